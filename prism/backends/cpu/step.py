"""What changes from one step to the next, in memory where the instructions expect it."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from prism.backends.cpu.memory import BUFFERS, allocate, round_up
from prism.backends.cpu.operands import BLOCK, CHUNK, Block, Heads
from prism.backends.interface import PAGE, Span
from prism.backends.paging import Paging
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
        self.paging = Paging(context, attrgetter("address"), BUFFERS.alignment)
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

    def add_layer(
        self, op: ops.Attention, kv_heads: int, key_width: int, value_width: int
    ) -> Heads:
        dimension_bytes, padded = PAGE * op.bits // 8, round_up(value_width, 16)
        key_bytes = dimension_bytes * round_up(key_width, 2)
        values = key_bytes + 2 * 4 * PAGE
        head_bytes = values + dimension_bytes * padded
        self._fewest_heads = min(self._fewest_heads, kv_heads)
        return Heads(
            kv_heads,
            op.window,
            op.bits,
            key_width,
            value_width,
            value_stride=4 * padded,
            start=self.paging.reserve_layer(op, kv_heads * head_bytes),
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

    def describe(self, spans: Sequence[Span[Any]], tokens: int, outputs: int) -> None:
        located, addresses = self.paging.locate(spans, tokens)
        self._pages = np.array(addresses, np.int64)
        table, longest, blocks = self._pages.ctypes.data, 0, []
        for index, (row, start, end, pages, window_pages, recurrent) in enumerate(located):
            self._positions[row : row + end - start] = np.arange(start, end)
            memory = end, table + pages, table + window_pages, recurrent
            self._spans[index] = row, end - start, start, *memory
            for boundary in range(start // BLOCK * BLOCK, end, BLOCK):
                first, last = max(boundary, start), min(boundary + BLOCK, end)
                blocks.append((row + first - start, last - first, first, *memory))
            longest = max(longest, end)
        self._blocks[: len(blocks)] = blocks

        # A few blocks cannot keep all threads evenly busy, unless their chunks are shared out.
        chunks = -(-longest // CHUNK)
        few = len(blocks) * self._fewest_heads < 16 * self.threads and self.threads > 1
        splits = chunks if few and tokens * chunks <= SUMMARY_SLOTS else 1
        self._counts[:] = tokens, outputs, len(blocks), splits, len(blocks) * splits, len(spans)
        for op, turns in self._ropes.items():
            if turns.known < longest:
                _extend(turns, op, min(round_up(longest, CHUNK), self._context))

    def _cell(self, index: int) -> int:
        return int(self._counts.ctypes.data) + 8 * index


def _extend(turns: _Turns, op: ops.Rope, end: int) -> None:
    cos, sin = op.turns(np.arange(turns.known, end))
    axis = 2 if op.interleaved else 1
    for part, members in enumerate(([cos, cos], [-sin, sin])):
        turns.table[turns.known : end, part] = np.stack(members, axis).reshape(len(cos), -1)
    turns.known = end
