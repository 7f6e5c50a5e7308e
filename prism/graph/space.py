"""Where the next range of bytes goes. Only offsets are handed out here, never memory."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from prism.graph.tensor import GraphError

MAX_CHUNKS = 16
UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class BufferType:
    """A kind of memory. Its buffers stay within `limit` bytes wherever that is possible."""

    alignment: int
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.alignment < 1 or self.alignment.bit_count() != 1:
            raise GraphError(f"an alignment must be a power of two, not {self.alignment}")
        if self.limit is not None and not 0 < self.limit <= UNBOUNDED:
            raise GraphError(f"a size limit must be positive and below 2**63, not {self.limit}")

    def align(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.alignment


class Span(NamedTuple):
    """A range of a chunk that has been taken."""

    chunk: Chunk
    start: int
    end: int

    def split(self, nbytes: int) -> tuple[Span, Span]:
        """The aligned part that holds `nbytes`, and the excess."""
        middle = self.start + self.chunk.type.align(nbytes)
        return Span(self.chunk, self.start, middle), Span(self.chunk, middle, self.end)

    def release(self) -> None:
        self.chunk.release(self.start, self.end)


class Chunk:
    """A future buffer."""

    def __init__(self, type: BufferType, capacity: int) -> None:
        self.type = type
        self.free = [(0, capacity)]
        """Sorted (start, end) ranges that never touch. The last is the tail, the others holes."""
        self.size = 0
        """The high-water mark."""

    def tightest_hole(self, size: int) -> int | None:
        """The index of the smallest hole that fits, the highest on a tie."""
        tightest, least = None, UNBOUNDED
        for index, (start, end) in enumerate(self.free[:-1]):
            if size <= end - start <= least:
                tightest, least = index, end - start
        return tightest

    def tail_cost(self, size: int) -> tuple[bool, int] | None:
        """Ranks a tail that fits: best is no growth and least slack, then least growth."""
        if not self.free or self.free[-1][1] - self.free[-1][0] < size:
            return None
        slack = self.size - self.free[-1][0] - size
        return slack < 0, abs(slack)

    def take(self, index: int, size: int) -> Span:
        """Take the low end of a free range."""
        start, end = self.free[index]
        if start + size == end:
            del self.free[index]
        else:
            self.free[index] = (start + size, end)
        self.size = max(self.size, start + size)
        return Span(self, start, start + size)

    def release(self, start: int, end: int) -> None:
        """Give a range back, merged with the free ranges that it touches."""
        if start == end:
            return
        free = self.free
        low = high = bisect_left(free, (start, end))
        if (low and free[low - 1][1] > start) or (high < len(free) and free[high][0] < end):
            raise GraphError(f"bytes {start} to {end} are freed twice")
        if low and free[low - 1][1] == start:
            low -= 1
            start = free[low][0]
        if high < len(free) and free[high][0] == end:
            end = free[high][1]
            high += 1
        free[low:high] = [(start, end)]


class Pool:
    """The chunks of one buffer type."""

    def __init__(self, type: BufferType) -> None:
        self.type = type
        self.chunks: list[Chunk] = []

    @property
    def sizes(self) -> list[int]:
        return [chunk.size for chunk in self.chunks]

    def take(self, nbytes: int) -> Span:
        """Take room from a hole, or else from a tail, or else from a new chunk."""
        size = self.type.align(nbytes)
        if size > UNBOUNDED:
            raise GraphError(f"{nbytes} bytes are more than any buffer can hold")
        for chunk in reversed(self.chunks):
            if (hole := chunk.tightest_hole(size)) is not None:
                return chunk.take(hole, size)
        costs = {chunk: cost for chunk in self.chunks if (cost := chunk.tail_cost(size))}
        chunk = min(costs, key=costs.__getitem__) if costs else self._open_chunk(size)
        return chunk.take(-1, size)

    def _open_chunk(self, size: int) -> Chunk:
        if len(self.chunks) == MAX_CHUNKS:
            raise GraphError(f"no room for {size} bytes in {MAX_CHUNKS} chunks")
        # The last chunk ignores the limit, since whatever is left has to go somewhere.
        limit = self.type.limit if len(self.chunks) < MAX_CHUNKS - 1 else None
        self.chunks.append(Chunk(self.type, max(limit or UNBOUNDED, size)))
        return self.chunks[-1]
