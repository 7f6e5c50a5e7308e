"""Takes matrices from the source to the draft, a few rows at a time, on several threads."""

import math
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Self

import numpy as np

from prism.errors import ModelError
from prism.formats import BlockFormat, FloatFormat, Format
from prism.formats.fields import Bytes, Floats
from prism.gguf import GgufFile, TensorInfo, release_pages
from prism.gguf.draft import Draft
from prism.graph import Tensor
from prism.progress import Progress
from prism.quantization.gptq import Curvature, round_rows
from prism.quantization.grids import MOST_HALF, group_size

_ROWS, _SAMPLED_ROWS = 192, 2048
_FITTING_COST = 8
"""About how many times longer it takes to fit a weight than to round it."""

Adjust = Callable[[Floats, slice], Floats]
"""From some rows of a matrix, and their numbers, to the values that are to be rounded."""


@dataclass(frozen=True)
class Matrix:
    """Rows of bytes as the source has them, and their place in the draft."""

    old: Bytes
    old_format: Format
    new: Bytes
    new_format: Format

    @classmethod
    def of(cls, old: Tensor, new: Tensor, *expert: int) -> Self:
        assert old.data is not None and isinstance(old.type, Format)
        assert new.data is not None and isinstance(new.type, Format)
        return cls(old.data[expert], old.type, new.data[expert], new.type)

    @property
    def blocks(self) -> BlockFormat:
        assert isinstance(self.new_format, BlockFormat)
        return self.new_format

    @property
    def group(self) -> int:
        return group_size(self.blocks)

    def rows(self, part: slice = slice(None)) -> Floats:
        return self.old_format.decode(self.old[part])

    def sample(self) -> Floats:
        return self.rows(slice(None, None, math.ceil(len(self.old) / _SAMPLED_ROWS)))


@dataclass
class Rounder:
    source: GgufFile
    draft: Draft
    pool: Executor
    sdclip: bool | float
    report: Callable[[int, int], None]
    _done: int = 0
    _total: int = 0
    _cost: int = 1

    @property
    def changes(self) -> dict[str, Format]:
        old, new = self.source.tensors, self.draft.file.tensors
        return {name: x.format for name, x in new.items() if x.format != old[name].format}

    def fill_whole(self, names: Collection[str], later: int = 0) -> None:
        """Copies or rounds these tensors. `later` is the source's bytes that `fill` gets next."""
        changes = self.changes
        self._total = sum(self.source.tensors[x].data.nbytes for x in names if x in changes)
        self._total += _FITTING_COST * later
        self.report(0, self._total)
        for name in names:
            old, new = self.source.tensors[name], self.draft.file.tensors[name]
            if name in changes:
                self.fill(Matrix(_flat(old), old.format, _flat(new), new.format))
            else:
                self.draft.write(new.data, old.data)
                release_pages(old.data)
        self._cost = _FITTING_COST

    def fill(
        self,
        matrix: Matrix,
        curvature: Curvature | None = None,
        adjust: Adjust | None = None,
        factors: Floats | None = None,
    ) -> None:
        def encode(part: slice) -> Bytes:
            rows = adjust(matrix.rows(part), part) if adjust else matrix.rows(part)
            if isinstance(matrix.new_format, FloatFormat):
                return matrix.new_format.encode(rows)
            return round_rows(rows, matrix.blocks, curvature, factors, self._clip(matrix.blocks))

        parts = _parts(matrix.old)
        for part, raw in zip(parts, self.pool.map(encode, parts), strict=True):
            self.draft.write(matrix.new[part], raw)
            release_pages(matrix.old[part])
            self._done += self._cost * matrix.old[part].nbytes
            self.report(self._done, self._total)

    def _clip(self, format: BlockFormat) -> float | None:
        if self.sdclip is True:
            return 20 if len(format.codes.values) > 64 else 12.85
        return self.sdclip or None


def check_weights(
    file: GgufFile, formats: dict[str, Format], pool: Executor, progress: Progress
) -> None:
    """Refuses now what would spoil the result after a long wait."""
    names = list(file.tensors)
    # Only the loop holds the results, so leaving it cancels the tensors that have not begun.
    for index, largest in enumerate(pool.map(_largest, file.tensors.values())):
        name = names[index]
        if not np.isfinite(largest):
            raise ModelError(f"The weights of {name!r} are not all finite.")
        if largest > MOST_HALF and formats[name] != file.tensors[name].format:
            raise ModelError(f"The weights of {name!r} reach {largest:g}, too much to scale.")
        progress("Checking weights", index + 1, len(names))


def _largest(tensor: TensorInfo) -> float:
    largest = np.float32(0)
    for rows in map(_flat(tensor).__getitem__, _parts(_flat(tensor))):
        with np.errstate(all="ignore"):
            largest = np.abs(tensor.format.decode(rows)).max(initial=largest)
        release_pages(rows)
    return float(largest)


def _flat(tensor: TensorInfo) -> Bytes:
    return tensor.data.reshape(math.prod(tensor.shape[:-1]), tensor.data.shape[-1])


def _parts(rows: Bytes) -> list[slice]:
    return [slice(start, start + _ROWS) for start in range(0, len(rows), _ROWS)]
