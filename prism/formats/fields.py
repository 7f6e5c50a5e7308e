"""The vocabulary of a format declaration: where numbers lie in a block, and what they mean.

A field holds a sequence of values. Its `read` takes blocks as a uint8 array [blocks, bytes] and
gives the first `count` values of each, and its `write` stores values [blocks, count]. Backends
interpret the same declarations in their own way.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Bits:
    """Unsigned values of `width` bits: a strided view of a block, counted in bits.

    Value 0 starts `shift` bits after byte `offset`. Each of `axes`, innermost first, is a count
    and the bits between neighbours. `step` is the distance from one round of the axes to the next,
    and by default values just follow each other.
    """

    offset: int
    width: int
    axes: tuple[tuple[int, int], ...] = ()
    step: int | None = None
    shift: int = 0

    def position(self, index: Any) -> Any:
        """The first bit of a value, or of each of an array of them."""
        position = 8 * self.offset + self.shift
        for count, distance in self.axes:
            index, digit = divmod(index, count)
            position = position + digit * distance
        return position + index * (self.width if self.step is None else self.step)

    def read(self, blocks: Bytes, count: int) -> NDArray[np.uint32]:
        if (plain := self._plain(blocks, count)) is not None:
            return plain.astype(np.uint32)
        byte, shift = np.divmod(self.position(np.arange(count, dtype=np.int32)), 8)
        word = blocks[:, byte].astype(np.uint32)
        for more in range(1, (int(shift.max()) + self.width + 7) // 8):
            following = np.minimum(byte + more, blocks.shape[1] - 1)
            word |= blocks[:, following].astype(np.uint32) << 8 * more
        word >>= shift.astype(np.uint32)
        return word & np.uint32((1 << self.width) - 1)

    def write(self, blocks: Bytes, values: NDArray[np.uint32]) -> None:
        """Only the low bits of each value are stored."""
        if (plain := self._plain(blocks, values.shape[1])) is not None:
            plain[:] = values
            return
        byte, shift = np.divmod(self.position(np.arange(values.shape[1])), 8)
        # Values that start at the same bit of a byte never share one.
        for start in set(shift.tolist()):
            word, mask = values[:, shift == start] << start, (1 << self.width) - 1 << start
            for more in range((start + self.width + 7) // 8):
                places, own = byte[shift == start] + more, np.uint8(mask >> 8 * more & 255)
                new = (word >> 8 * more).astype(np.uint8)
                blocks[:, places] = blocks[:, places] & ~own | new & own

    def _plain(self, blocks: Bytes, count: int) -> NDArray[Any] | None:
        """A view of the values, if they are just an array of integers."""
        if self != Bits(self.offset, self.width) or self.width not in (8, 16, 32):
            return None
        size = self.width // 8
        return blocks[:, self.offset : self.offset + size * count].view(f"<u{size}")


def strided(offset: int, width: int, stride: int) -> Bits:
    """Values packed so that those which share a byte lie `stride` apart."""
    return Bits(offset, width, axes=((stride, 8), (8 // width, width)), step=8 * stride)


Planes = tuple[Bits, ...]
"""One number whose bits lie in several places, lowest bits first."""


def width_of(planes: Planes) -> int:
    return sum(plane.width for plane in planes)


def read_planes(planes: Planes, blocks: Bytes, count: int) -> NDArray[np.uint32]:
    values = planes[0].read(blocks, count)
    for index, plane in enumerate(planes[1:], 1):
        values |= plane.read(blocks, count) << width_of(planes[:index])
    return values


def write_planes(planes: Planes, blocks: Bytes, values: NDArray[np.uint32]) -> None:
    for index, plane in enumerate(planes):
        plane.write(blocks, values >> np.uint32(width_of(planes[:index])))


@dataclass(frozen=True)
class Integers:
    """`step * raw - zero`, or `table[raw]`, or `raw` in two's complement."""

    planes: Planes
    zero: int = 0
    step: int = 1
    table: tuple[int, ...] = ()
    signed: bool = False

    @property
    def values(self) -> tuple[int, ...]:
        """What each raw number stands for."""
        count = 1 << width_of(self.planes)
        if self.signed:
            return (*range(count // 2), *range(-count // 2, 0))
        return self.table or tuple(self.step * raw - self.zero for raw in range(count))

    def read(self, blocks: Bytes, count: int) -> Floats:
        return np.array(self.values, np.float32)[read_planes(self.planes, blocks, count)]

    def write(self, blocks: Bytes, values: Floats) -> None:
        least = min(self.values)
        raw = np.zeros(max(self.values) - least + 1, np.uint32)
        raw[np.subtract(self.values, least)] = range(len(self.values))
        write_planes(self.planes, blocks, raw[(values - least).astype(np.intp)])


class Encoding(Enum):
    """How bits stand for a real number."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    E4M3 = "e4m3"
    """Four bits of exponent and three of fraction. All ones is NaN, and there is no infinity."""
    UE4M3 = "ue4m3"
    """The same with the sign ignored, and with 0 in place of the positive NaN."""
    POWER = "power"
    """2 ** (byte - 128)."""


@dataclass(frozen=True)
class Reals:
    """Floating-point numbers, times a constant."""

    planes: Planes
    encoding: Encoding
    times: float = 1.0

    def read(self, blocks: Bytes, count: int) -> Floats:
        raw = read_planes(self.planes, blocks, count)
        match self.encoding:
            case Encoding.F32:
                values = raw.view(np.float32)
            case Encoding.F16:
                values = raw.astype(np.uint16).view(np.float16).astype(np.float32)
            case Encoding.BF16:
                values = (raw << 16).view(np.float32)
            case Encoding.E4M3 | Encoding.UE4M3:
                # As a half, these bits are exactly 256 times too small.
                values = ((raw & 0x7F) << 7).astype(np.uint16).view(np.float16) * np.float32(256)
                if self.encoding is Encoding.E4M3:
                    values[raw & 0x7F == 0x7F] = np.nan
                    values[raw >= 0x80] *= -1
                else:
                    values[raw == 0x7F] = 0
            case Encoding.POWER:
                values = np.ldexp(np.float32(1), raw.astype(np.int32) - 128)
        return values * np.float32(self.times)

    def write(self, blocks: Bytes, values: Floats) -> None:
        """Each value is rounded to the nearest. Only F32 and F16 can be written."""
        size = {Encoding.F32: 4, Encoding.F16: 2}[self.encoding]
        raw = (values / np.float32(self.times)).astype(f"f{size}").view(f"u{size}")
        write_planes(self.planes, blocks, raw.astype(np.uint32))


def half(offset: int, times: float = 1.0) -> Reals:
    return Reals((Bits(offset, 16),), Encoding.F16, times)
