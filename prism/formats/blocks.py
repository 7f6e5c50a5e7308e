"""Kinds of tensor type, and their NumPy decoders and encoders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prism.formats.codes import Codebook, Trits
from prism.formats.fields import Bytes, Floats, Integers, Planes, Reals


@dataclass(frozen=True)
class ElementType:
    """A row is a run of blocks, each of `weights` values in `size` bytes."""

    name: str
    weights: int
    size: int

    def row_bytes(self, width: int) -> int:
        return width // self.weights * self.size

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Format(ElementType, ABC):
    """A type that a GGUF file stores under the number `id`."""

    id: int

    def decode(self, raw: Bytes) -> Floats:
        """Rows of bytes [..., row bytes] as float32 [..., width]."""
        values = self.decode_blocks(raw.reshape(-1, self.size))
        return values.reshape(*raw.shape[:-1], raw.shape[-1] // self.size * self.weights)

    @abstractmethod
    def decode_blocks(self, blocks: Bytes) -> Floats: ...

    @property
    @abstractmethod
    def planes(self) -> Planes:
        """Every bit field of a block."""


@dataclass(frozen=True, repr=False)
class FloatFormat(Format):
    """Each weight is a floating-point number."""

    value: Reals

    def decode_blocks(self, blocks: Bytes) -> Floats:
        return self.value.read(blocks, 1)

    def encode(self, values: Floats) -> Bytes:
        """The inverse of `decode`."""
        blocks = np.zeros((values.size, self.size), np.uint8)
        self.value.write(blocks, values.reshape(-1, 1))
        return blocks.reshape(*values.shape[:-1], -1)

    @property
    def planes(self) -> Planes:
        return self.value.planes


class Factors(NamedTuple):
    """The two parts of a `Scale`: [blocks, 1] and [blocks, groups]."""

    block: Floats
    groups: Floats


@dataclass(frozen=True)
class Scale:
    """A number for the whole block, or one for each of its groups, or their product."""

    block: Reals | None = None
    groups: Integers | Reals | None = None

    def read(self, blocks: Bytes, groups: int) -> Floats:
        scale = self.block.read(blocks, 1) if self.block else np.ones(1, np.float32)
        return scale * self.groups.read(blocks, groups) if self.groups else scale

    def write(self, blocks: Bytes, factors: Factors) -> None:
        for field, values in zip((self.block, self.groups), factors, strict=True):
            if field:
                field.write(blocks, values)

    @property
    def planes(self) -> Planes:
        return tuple(plane for part in (self.block, self.groups) if part for plane in part.planes)


@dataclass(frozen=True, repr=False)
class BlockFormat(Format):
    """weight = scale * code - minimum, where `group` weights share a scale and a minimum."""

    codes: Integers | Trits | Codebook
    scale: Scale
    minimum: Scale | None = None
    group: int = 32

    def decode_blocks(self, blocks: Bytes) -> Floats:
        groups = self.weights // self.group
        codes = self.codes.read(blocks, self.weights).reshape(-1, groups, self.group)
        values = self.scale.read(blocks, groups)[..., np.newaxis] * codes
        if self.minimum:
            values -= self.minimum.read(blocks, groups)[..., np.newaxis]
        return values

    def encode_blocks(self, codes: Floats, scale: Factors, minimum: Factors | None = None) -> Bytes:
        """Stores what a quantiser has chosen. The codes are [blocks, weights]."""
        assert isinstance(self.codes, Integers)
        blocks = np.zeros((len(codes), self.size), np.uint8)
        self.codes.write(blocks, codes)
        self.scale.write(blocks, scale)
        if self.minimum and minimum:
            self.minimum.write(blocks, minimum)
        return blocks

    def rescale(self, raw: Bytes, factors: Floats) -> Bytes:
        """Rows of bytes [rows, row bytes], each times its factor. The codes stay as they are."""
        blocks = raw.reshape(-1, self.size).copy()
        factors = factors.repeat(len(blocks) // len(raw))[:, np.newaxis]
        for field in (part.block for part in (self.scale, self.minimum) if part and part.block):
            field.write(blocks, field.read(blocks, 1) * factors)
        return blocks.reshape(raw.shape)

    @property
    def planes(self) -> Planes:
        return self.codes.planes + self.scale.planes + (self.minimum or Scale()).planes
