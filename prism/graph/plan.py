"""A finished memory plan, and its binding to real memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prism.formats.fields import Bytes
from prism.graph.space import BufferType
from prism.graph.tensor import GraphError, Tensor


class Buffer(NamedTuple):
    """One block of memory. Its type is an index into the allocator's types."""

    type: int
    nbytes: int


class Placement(NamedTuple):
    """Where a tensor starts. Its buffer is an index into the plan's buffers."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Plan:
    """The buffers that a graph needs, and each tensor's place in them. It holds no memory."""

    types: tuple[BufferType, ...]
    buffers: tuple[Buffer, ...]
    placements: Mapping[Tensor, Placement]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def bind(self, allocate: Callable[[Buffer], Bytes] | None = None) -> Binding:
        """Give each buffer a new arena, from `allocate` or else from NumPy. None is cleared."""
        for tensor, (buffer, offset) in self.placements.items():
            known = 0 <= buffer < len(self.buffers)
            if not (known and 0 <= offset <= self.buffers[buffer].nbytes - tensor.nbytes):
                raise GraphError(f"{tensor} at {buffer}:{offset} lies outside the plan's buffers")
        return Binding(self, tuple(self._arena(buffer, allocate) for buffer in self.buffers))

    def _arena(self, buffer: Buffer, allocate: Callable[[Buffer], Bytes] | None) -> Bytes:
        alignment = self.types[buffer.type].alignment
        try:
            arena = allocate(buffer) if allocate else _aligned_bytes(buffer.nbytes, alignment)
        except (MemoryError, OSError) as error:
            raise GraphError(f"cannot allocate a buffer of {buffer.nbytes:,} bytes") from error
        is_flat = arena.dtype == np.uint8 and arena.ndim == 1 and arena.flags.c_contiguous
        if not is_flat or arena.size < buffer.nbytes:
            raise GraphError(f"an arena must be a flat uint8 array of {buffer.nbytes:,} or more")
        if buffer.nbytes and arena.ctypes.data % alignment:
            raise GraphError(f"an arena must start at a multiple of {alignment} bytes")
        return arena


@dataclass(frozen=True, eq=False)
class Binding:
    """A plan with its memory: one arena for each buffer."""

    plan: Plan
    arenas: tuple[Bytes, ...]

    def __getitem__(self, tensor: Tensor) -> Bytes:
        """The tensor's bytes, from its first to its last, as a flat view."""
        root = tensor.root
        if root.data is not None:
            memory = root.data.reshape(-1)
        elif root in self.plan.placements:
            buffer, offset = self.plan.placements[root]
            memory = self.arenas[buffer][offset:]
        else:
            raise GraphError(f"{tensor} is not in the plan")
        return memory[tensor.offset : tensor.offset + tensor.nbytes]


def _aligned_bytes(nbytes: int, alignment: int) -> Bytes:
    memory = np.empty(nbytes + alignment - 1, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]
