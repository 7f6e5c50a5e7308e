"""An open GGUF model: its metadata, and its tensors as views of the mapped files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError
from prism.formats import FORMATS, Format
from prism.gguf.header import Header, TensorEntry, align, damaged, incomplete, parse_header
from prism.gguf.mapping import Stamp, map_file
from prism.gguf.metadata import Metadata
from prism.gguf.splits import part_names

_LEGACY_Q2_0 = FORMATS["Q2_0_LEGACY"]
_MODERN_FORMATS = {format.id: format for format in FORMATS.values() if format is not _LEGACY_Q2_0}
_LEGACY_FORMATS = _MODERN_FORMATS | {_LEGACY_Q2_0.id: _LEGACY_Q2_0}
_MAX_WEIGHTS = 1 << 48


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """`shape` is in NumPy's order, and `data` holds the raw rows: [..., row bytes]."""

    name: str
    shape: tuple[int, ...]
    format: Format
    data: NDArray[np.uint8] = field(repr=False)


@dataclass(eq=False)
class GgufFile:
    """Of a split model, `path` and `metadata` are the first part's and the rest covers all."""

    path: Path
    size: int
    metadata: Metadata = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)
    stamps: tuple[Stamp, ...] = field(default=(), repr=False)

    def close(self) -> None:
        """Let go of the files. Each stays mapped while a view of its tensors is alive."""
        self.tensors = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_gguf(path: str | PathLike[str]) -> GgufFile:
    """Open a GGUF file, or any part of a split one. No weights are read yet."""
    parts = _all_parts(_open_part(Path(path)))
    formats = _choose_formats(parts)
    tensors: dict[str, TensorInfo] = {}
    for tensor in (tensor for part in parts for tensor in _view_tensors(part, formats)):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise damaged(parts[0].path, f"the tensor {tensor.name!r} appears twice")

    path, metadata = parts[0].path, parts[0].header.metadata
    expected = metadata.integer("split.tensors.count", None) if len(parts) > 1 else None
    if expected not in (None, len(tensors)):
        raise damaged(path, f"its parts should hold {expected} tensors, but hold {len(tensors)}")
    stamps = tuple(part.stamp for part in parts)
    return GgufFile(path, sum(part.content.size for part in parts), metadata, tensors, stamps)


@dataclass(frozen=True)
class _Part:
    path: Path
    header: Header
    content: NDArray[np.uint8]
    stamp: Stamp


def _open_part(path: Path) -> _Part:
    mapping = map_file(path)
    header = parse_header(path, mapping)
    for entry in header.tensors:
        if entry.type_id not in _MODERN_FORMATS:
            raise _unsupported(path, entry)
    return _Part(
        path, header, np.frombuffer(mapping, np.uint8), Stamp(path.absolute(), path.stat())
    )


def _all_parts(given: _Part) -> list[_Part]:
    count = given.header.metadata.integer("split.count", 1)
    if count <= 1:
        return [given]
    names = part_names(given.path.name)
    if len(names) != count:
        raise ModelError(
            f"{given.path} is one of {count} parts, but the others cannot be found from its name. "
            f"Name them like model-00001-of-{count:05}.gguf."
        )
    parts = []
    # Links are not resolved: in a hub cache, the parts lie side by side only as links.
    for index, path in enumerate(map(given.path.with_name, names)):
        if not path.exists():
            raise ModelError(f"Part {index + 1} of {count} of the model is missing: {path}")
        part = given if path == given.path else _open_part(path)
        if part.header.metadata.integer("split.no", None) != index:
            raise damaged(path, f"it is not part {index + 1} of {count}, as its name says")
        parts.append(part)
    return parts


@dataclass(frozen=True)
class _Span:
    """The bytes that a tensor takes in its file, if it has this format."""

    entry: TensorEntry
    format: Format
    start: int
    end: int


def _choose_formats(parts: list[_Part]) -> dict[int, Format]:
    """Two layouts share Q2_0's number, and only the room that tensors take tells them apart."""
    if str(parts[0].header.metadata.get("general.quantization_version")) == "TQ2_0_G128":
        raise ModelError(
            f"{parts[0].path} uses oxibonsai's TQ2_0_G128 layout, which prism cannot run. "
            "Use the publisher's Q2_0 or PQ2_0 file."
        )
    filled = [part for part in parts if part.header.tensors]
    legacy, modern = _find_ends(filled, _LEGACY_FORMATS), _find_ends(filled, _MODERN_FORMATS)
    if not (legacy and modern):
        return _LEGACY_FORMATS if legacy else _MODERN_FORMATS
    # The offsets allow both. A file too short for the modern layout may be a download that
    # stopped, so it is legacy only if it ends just where that layout does.
    too_short = any(part.content.size < end for part, end in modern)
    exact = all(
        part.content.size in (end, align(end, part.header.alignment)) for part, end in legacy
    )
    return _LEGACY_FORMATS if too_short and exact else _MODERN_FORMATS


def _find_ends(parts: list[_Part], formats: dict[int, Format]) -> list[tuple[_Part, int]]:
    """Where each part's last tensor ends. Empty if the offsets rule these formats out."""
    try:
        return [(part, _lay_out(part, formats)[-1].end) for part in parts]
    except ModelError:
        return []


def _lay_out(part: _Part, formats: dict[int, Format]) -> list[_Span]:
    header, spans, end = part.header, [], part.header.data_start
    for entry in header.tensors:
        format, start = formats[entry.type_id], header.data_start + entry.offset
        *rows, width = entry.shape
        if width % format.weights or math.prod(filter(None, entry.shape)) > _MAX_WEIGHTS:
            reason = f"the {format} tensor {entry.name!r} cannot have the shape {entry.shape}"
            raise damaged(part.path, reason)
        # A gap or an overlap means that the writer had other sizes in mind than ours.
        if start != align(end, header.alignment):
            raise damaged(part.path, f"the tensor {entry.name!r} does not follow the one before")
        end = start + math.prod(rows) * format.row_bytes(width)
        spans.append(_Span(entry, format, start, end))
    return spans


def _view_tensors(part: _Part, formats: dict[int, Format]) -> Iterator[TensorInfo]:
    spans = _lay_out(part, formats)
    if spans and spans[-1].end > part.content.size:
        raise incomplete(part.path, "its tensors", spans[-1].end, part.content.size)
    for span in spans:
        *rows, width = span.entry.shape
        raw = part.content[span.start : span.end].reshape(*rows, span.format.row_bytes(width))
        yield TensorInfo(span.entry.name, span.entry.shape, span.format, raw)


def _unsupported(path: Path, entry: TensorEntry) -> ModelError:
    from gguf import GGMLQuantizationType  # Slow to import, and needed only to name the type.

    name = {kind.value: kind.name for kind in GGMLQuantizationType}.get(entry.type_id)
    kind = f"the type {name}" if name else f"the unknown type {entry.type_id}"
    return ModelError(
        f"{path} stores the tensor {entry.name!r} in {kind}, which prism cannot run. "
        "Use another quantisation of the model, such as Q4_K_M or Q8_0."
    )
