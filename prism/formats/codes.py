"""Codes that are more than a bit field: digits in base 3, and entries of a codebook."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from prism.formats.fields import Bits, Bytes, Floats, Planes, read_planes


@dataclass(frozen=True)
class Trits:
    """-1, 0 or 1. A byte is a fraction of 256, and its base-3 digits are read off the top.

    A run is (offset, bytes, digits in each). It gives the first digit of each of its bytes, then
    the second of each, and so on.
    """

    runs: tuple[tuple[int, int, int], ...]
    values = (-1, 0, 1)

    @property
    def planes(self) -> Planes:
        return tuple(Bits(offset, 8) for offset, _, _ in self.runs)

    @property
    def places(self) -> list[tuple[int, int]]:
        """For each weight, its byte and the factor that brings its digit to the top."""
        return [
            (offset + byte, 3**digit)
            for offset, count, digits in self.runs
            for digit in range(digits)
            for byte in range(count)
        ]

    def read(self, blocks: Bytes, count: int) -> Floats:
        byte, factor = np.array(self.places, np.uint16).T
        digits = (blocks[:, byte] * factor & 255) * 3 >> 8
        return np.asarray(digits, np.float32) - 1


@dataclass(frozen=True)
class Codebook:
    """An index picks an entry of `run` weights, and each of those is one of a few `levels`."""

    name: str
    """Of the type whose entries the `gguf` package holds."""
    run: int
    levels: tuple[int, ...]
    index: Planes
    signs: Bits | None = None
    """A bit for each of eight weights. If there are seven, the eighth makes the count even."""
    nudges: Bits | None = None
    """A bit for eight weights, which move up by 1, or down if it is set."""

    @property
    def planes(self) -> Planes:
        return (*self.index, *(plane for plane in (self.signs, self.nudges) if plane))

    @property
    def values(self) -> tuple[int, ...]:
        if self.nudges:
            return tuple(level + nudge for level in self.levels for nudge in (-1, 1))
        return (*self.levels, *(-level for level in self.levels))

    @property
    def entries(self) -> NDArray[np.intp]:
        """[entries, run]: the number of each weight's level."""
        return _load_entries(self.name)

    def read(self, blocks: Bytes, count: int) -> Floats:
        table = np.array(self.levels, np.float32)[self.entries]
        values = table[read_planes(self.index, blocks, count // self.run)].reshape(
            len(blocks), -1, 8
        )
        if self.signs:
            signs = self.signs.read(blocks, count // 8).astype(np.uint8)
            if self.signs.width == 7:
                signs |= np.bitwise_count(signs) << 7
            values[np.unpackbits(signs[..., np.newaxis], axis=-1, bitorder="little") == 1] *= -1
        if self.nudges:
            values += np.where(self.nudges.read(blocks, count // 8), -1, 1)[..., np.newaxis]
        return values.reshape(len(blocks), count)


@cache
def _load_entries(name: str) -> NDArray[np.intp]:
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    return np.asarray(np.searchsorted(source.grid_map, source.grid)).reshape(source.grid_shape)
