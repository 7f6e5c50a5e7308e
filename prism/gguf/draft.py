"""A copy of a model's file in other tensor types, filled in any order and read as it fills."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from prism.formats import Format
from prism.formats.fields import Bytes
from prism.gguf.file import GgufFile, read_gguf
from prism.gguf.header import align, parse_header
from prism.gguf.mapping import map_file

_VERSION, _UINT32 = 3, 4


class Draft:
    """The source's settings are copied byte for byte, except for those of a split and `changes`."""

    def __init__(
        self,
        path: Path,
        source: GgufFile,
        formats: Mapping[str, Format],
        changes: Mapping[str, int],
    ) -> None:
        with map_file(source.path) as content:
            header = parse_header(source.path, content)
            places = header.setting_bytes.items()
            settings = {key: content[at] for key, at in places if not key.startswith("split.")}
        for key, value in changes.items():
            settings[key] = _string(key) + struct.pack("<II", _UINT32, value)

        parts = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(formats), len(settings))]
        parts += settings.values()
        end = 0
        for name, format in formats.items():
            *rows, width = shape = source.tensors[name].shape
            entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], format.id, end)
            parts.append(_string(name) + entry)
            end += align(math.prod(rows) * format.row_bytes(width), header.alignment)
        with path.open("wb") as stream:
            start = align(stream.write(b"".join(parts)), header.alignment)
            stream.truncate(start + end)

        self.file = read_gguf(path)
        first = next(iter(self.file.tensors.values()))
        self._origin = first.data.ctypes.data - start
        self._stream = path.open("r+b")

    def write(self, place: Bytes, raw: Bytes) -> None:
        """`place` is a contiguous view of a tensor of `file`.

        This does not go through the mapping, where a full disk would kill the process.
        """
        assert place.flags.c_contiguous and place.size == raw.size
        self._stream.seek(place.ctypes.data - self._origin)
        self._stream.write(np.ascontiguousarray(raw).data)
        self._stream.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()
        self._stream.close()


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded
