"""What changes from one step to the next, in memory where the instructions expect it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism.backends.cpu.memory import allocate, round_up
from prism.backends.cpu.operands import BLOCK, CHUNK, Block, Heads
from prism.backends.cpu.pages import CpuPage
from prism.backends.interface import PAGE, Span, Store
from prism.graph import ops
from prism.graph.tensor import Rows

SUMMARY_SLOTS = 2048
"""The most tokens times chunks in a step whose attention is split by chunk."""
_TOKENS, _OUTPUTS, _BLOCKS, _SPLITS, _PARTS, _SPANS = range(6)


@dataclass
class _Turns:
    """A rope's cosines and sines, worked out as sequences grow."""

    table: np.ndarray[tuple[int, int, int], np.dtype[np.float32]]
    known: int = 0


class Step:
    def __init__(self, tokens: int, context: int, threads: int) -> None:
        self.page_bytes = dict.fromkeys(Store, 0)
        self._window, self._whole = 0, False
        self._context, self.threads, self._fewest_heads = context, threads, 1 << 30
        self._counts = np.zeros(6, np.int64)
        self._positions = np.zeros(tokens, np.int32)
        self._blocks = np.zeros((tokens, len(Block._fields)), np.int64)
        self._spans = np.zeros_like(self._blocks)
        self._ropes: dict[ops.Rope, _Turns] = {}
        self._pages = np.zeros(0, np.int64)
        self.positions: int = self._positions.ctypes.data
        self.blocks: int = self._blocks.ctypes.data
        self.spans: int = self._spans.ctypes.data
        self.span_count = self._cell(_SPANS)
        self.block_count, self.splits, self.parts = map(self._cell, (_BLOCKS, _SPLITS, _PARTS))

    def count(self, rows: Rows) -> int:
        return self._cell(_TOKENS if rows is Rows.TOKENS else _OUTPUTS)

    def reserve(self, store: Store, nbytes: int) -> int:
        """Makes room in every page of a kind, and gives the offset."""
        start = self.page_bytes[store]
        self.page_bytes[store] += round_up(nbytes, 64)
        return start

    def add_layer(
        self, op: ops.Attention, kv_heads: int, key_width: int, value_width: int
    ) -> Heads:
        dimension_bytes, padded = PAGE * op.bits // 8, round_up(value_width, 16)
        key_bytes = dimension_bytes * round_up(key_width, 2)
        values = key_bytes + 2 * 4 * PAGE
        head_bytes = values + dimension_bytes * padded
        self._fewest_heads = min(self._fewest_heads, kv_heads)
        self._window, self._whole = max(self._window, op.window), self._whole or not op.causal
        return Heads(
            kv_heads,
            op.window,
            op.bits,
            key_width,
            value_width,
            value_stride=4 * padded,
            start=self.reserve(Store.WINDOW if op.window else Store.FULL, kv_heads * head_bytes),
            head_bytes=head_bytes,
            key_scales=key_bytes,
            value_scales=key_bytes + 4 * PAGE,
            values=values,
        )

    def turns(self, op: ops.Rope) -> int:
        if op not in self._ropes:
            memory = allocate(self._context * 16 * len(op.frequencies))
            self._ropes[op] = _Turns(memory.view(np.float32).reshape(self._context, 2, -1))
        return int(self._ropes[op].table.ctypes.data)

    def describe(self, spans: Sequence[Span[CpuPage]], tokens: int, outputs: int) -> None:
        self._pages = np.array([x for span in spans for x in self._addresses(span)], np.int64)
        table, row, longest = self._pages.ctypes.data, 0, 0
        blocks = []
        for index, span in enumerate(spans):
            start, end = span.start, span.start + span.count
            self._positions[row : row + span.count] = np.arange(start, end)
            recurrent = span.recurrent.address if span.recurrent else 0
            memory = end, table, table + 8 * len(span.pages), recurrent
            self._spans[index] = row, span.count, start, *memory
            for boundary in range(start // BLOCK * BLOCK, end, BLOCK):
                first, last = max(boundary, start), min(boundary + BLOCK, end)
                blocks.append((row + first - start, last - first, first, *memory))
            table += 8 * (len(span.pages) + len(span.window_pages))
            row, longest = row + span.count, max(longest, end)
        if row != tokens:
            raise ValueError(f"the spans hold {row} tokens, and the inputs {tokens}")
        self._blocks[: len(blocks)] = blocks

        # A few blocks cannot keep all threads evenly busy, unless their chunks are shared out.
        chunks = -(-longest // CHUNK)
        few = len(blocks) * self._fewest_heads < 16 * self.threads and self.threads > 1
        splits = chunks if few and tokens * chunks <= SUMMARY_SLOTS else 1
        self._counts[:] = tokens, outputs, len(blocks), splits, len(blocks) * splits, len(spans)
        for op, turns in self._ropes.items():
            if turns.known < longest:
                _extend(turns, op, min(round_up(longest, CHUNK), self._context))

    def _addresses(self, span: Span[CpuPage]) -> list[int]:
        """Of its full pages and then its window pages. All that it needs must exist."""
        end, sizes = span.start + span.count, self.page_bytes
        pages, passed = -(-end // PAGE), max(span.start + 1 - self._window, 0) // PAGE
        windowed = [page.address if page else 0 for page in span.window_pages]
        if (
            not 0 <= span.start < end <= self._context
            or (sizes[Store.FULL] and len(span.pages) < pages)
            or (sizes[Store.WINDOW] and (len(windowed) < pages or 0 in windowed[passed:pages]))
            or (sizes[Store.RECURRENT] and not span.recurrent)
            or (self._whole and span.start)
        ):
            raise ValueError(f"positions {span.start} to {end} lie outside the sequence's memory")
        return [page.address for page in span.pages] + windowed

    def _cell(self, index: int) -> int:
        return int(self._counts.ctypes.data) + 8 * index


def _extend(turns: _Turns, op: ops.Rope, end: int) -> None:
    cos, sin = op.turns(np.arange(turns.known, end))
    axis = 2 if op.interleaved else 1
    for part, members in enumerate(([cos, cos], [-sin, sin])):
        turns.table[turns.known : end, part] = np.stack(members, axis).reshape(len(cos), -1)
    turns.known = end
