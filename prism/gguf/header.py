"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package has a reader too, but it takes seconds over a large vocabulary.
"""

import re
import struct
from dataclasses import dataclass
from mmap import mmap
from pathlib import Path
from typing import Any

import numpy as np

from prism.errors import ModelError
from prism.gguf.metadata import Metadata

_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS, _MAX_NESTING, _MAX_NAME_BYTES = 4, 8, 65535
# In a large file, a damaged length would otherwise have gigabytes of weights read as a setting.
_MAX_HEADER_BYTES = 128 << 20

# Value types by their number in the file. Numbers are given as `struct` codes.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# How files that are mistaken for models begin.
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "an HTML page. Download the file itself, not the page about it",
    rb"lmgg|fmgg|tjgg|algg": "in the old GGML format. Use a GGUF version of the model",
    rb'(?s).{4}\0{4}\{\s*"': "a safetensors file. Give the checkpoint's folder instead",
}


@dataclass(frozen=True)
class TensorEntry:
    """`shape` is in NumPy's order, and `offset` counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorEntry]
    alignment: int
    data_start: int
    setting_bytes: dict[str, slice]
    """Where each setting lies in the file, with its name and type."""


def parse_header(path: Path, content: mmap) -> Header:
    cursor = _Cursor(path, content)
    _check_signature(cursor)
    tensor_count = cursor.count("the list of tensors")
    values: dict[str, Any] = {}
    places = {}
    for _ in range(cursor.count("the list of settings")):
        start, key = cursor.position, cursor.name("the name of a setting")
        item = f"the setting {key!r:.200}"
        if key in values:
            raise damaged(path, f"{item} appears twice")
        values[key] = _read_value(cursor, item)
        places[key] = slice(start, cursor.position)
    tensors: dict[str, TensorEntry] = {}
    for entry in (_read_tensor_entry(cursor) for _ in range(tensor_count)):
        if tensors.setdefault(entry.name, entry) is not entry:
            raise damaged(path, f"the tensor {entry.name!r:.200} appears twice")

    metadata = Metadata(values)
    alignment = metadata.integer("general.alignment", _DEFAULT_ALIGNMENT)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(path, f"'general.alignment' is {alignment}, which is not a power of two")
    data_start = align(cursor.position, alignment)
    return Header(metadata, list(tensors.values()), alignment, data_start, places)


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is damaged: {reason}.")


def incomplete(path: Path, item: str, expected: int, actual: int) -> ModelError:
    return ModelError(
        f"{path} is an incomplete download, or damaged: to hold {item} it needs at least "
        f"{expected:,} bytes, but it has {actual:,}. Download it again."
    )


class _Cursor:
    """Reads a file from the start, never past its end. `item` names what is read, for errors."""

    def __init__(self, path: Path, content: mmap) -> None:
        self.path, self.content, self.position = path, content, 0
        self._limit = min(len(content), _MAX_HEADER_BYTES)

    def require(self, size: int, item: str) -> None:
        if self.position + size > self._limit:
            raise self._overrun(item, self.position + size)

    def take(self, size: int, item: str) -> bytes:
        self.require(size, item)
        self.position += size
        return self.content[self.position - size : self.position]

    def number(self, code: str, item: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}"), item))[0]

    def count(self, item: str) -> int:
        """The length of a list whose elements each hold a length."""
        count: int = self.number("Q", item)
        self.require(count * _LENGTH.size, item)
        return count

    def name(self, item: str) -> str:
        if (length := self.number("Q", item)) > _MAX_NAME_BYTES:
            raise damaged(self.path, f"{item} is {length:,} bytes long")
        return self.take(length, item).decode("utf-8", "surrogateescape")

    def strings(self, count: int, item: str) -> tuple[str, ...]:
        # Vocabularies make this loop most of the time it takes to open a model, so it is inlined.
        content, end, strings = self.content, self.position, []
        size, length_at = self._limit, _LENGTH.unpack_from
        for _ in range(count):
            start = end + 8
            end = start + length_at(content, end)[0] if start <= size else start
            if end > size:
                raise self._overrun(item, end)
            strings.append(content[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return tuple(strings)

    def _overrun(self, item: str, end: int) -> ModelError:
        if end > len(self.content):
            return incomplete(self.path, item, end, len(self.content))
        return damaged(self.path, f"{item} takes its header past {_MAX_HEADER_BYTES >> 20} MiB")


def _check_signature(cursor: _Cursor) -> None:
    path, opening = cursor.path, cursor.content[:256]
    if not b"GGUF".startswith(opening[:4]):
        for pattern, description in _LOOKALIKES.items():
            if re.match(pattern, opening):
                raise ModelError(f"{path} is not a GGUF file: it is {description}.")
        raise ModelError(f"{path} is not a GGUF file: it begins with {opening[:8]!r}.")
    version = int.from_bytes(cursor.take(8, "the header")[4:], "little")
    if version and version % (1 << 24) == 0:
        raise ModelError(f"{path} is a big-endian GGUF file. Use a little-endian one.")
    if version not in (2, 3):
        raise ModelError(f"{path} has GGUF version {version}, and prism reads versions 2 and 3.")


def _read_value(cursor: _Cursor, item: str) -> Any:
    kind = cursor.number("I", item)
    if kind == _STRING:
        return cursor.strings(1, item)[0]
    if kind != _ARRAY:
        return cursor.number(_number_code(cursor.path, kind, item), item)
    return _read_array(cursor, item, depth=1)


def _read_array(cursor: _Cursor, item: str, depth: int) -> Any:
    if depth > _MAX_NESTING:
        raise damaged(cursor.path, f"{item} nests arrays more than {_MAX_NESTING} deep")
    kind = cursor.number("I", item)
    if kind == _STRING:
        return cursor.strings(cursor.count(item), item)
    if kind == _ARRAY:
        return tuple(_read_array(cursor, item, depth + 1) for _ in range(cursor.count(item)))
    dtype = np.dtype("<" + _number_code(cursor.path, kind, item))
    return np.frombuffer(cursor.take(cursor.number("Q", item) * dtype.itemsize, item), dtype)


def _number_code(path: Path, kind: int, item: str) -> str:
    if kind not in _NUMBERS:
        raise damaged(path, f"{item} has the unknown value type {kind}")
    return _NUMBERS[kind]


def _read_tensor_entry(cursor: _Cursor) -> TensorEntry:
    name = cursor.name("the name of a tensor")
    item = f"the tensor {name!r:.200}"
    dimensions = cursor.number("I", item)
    if dimensions > _MAX_DIMENSIONS:
        raise damaged(cursor.path, f"{item} has {dimensions} dimensions, and the most is 4")
    lengths = [cursor.number("Q", item) for _ in range(dimensions)] or [1]
    type_id, offset = cursor.number("I", item), cursor.number("Q", item)
    return TensorEntry(name, tuple(reversed(lengths)), type_id, offset)
