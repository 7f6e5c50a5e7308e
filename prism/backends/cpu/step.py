"""What changes from one step to the next, in memory where the instructions expect it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism.backends.cpu.memory import allocate, round_up
from prism.backends.cpu.operands import BLOCK, CHUNK, Block, Heads
from prism.backends.cpu.pages import CpuPage
from prism.backends.interface import PAGE, Span
from prism.graph import ops
from prism.graph.tensor import Rows

SUMMARY_SLOTS = 2048
"""The most tokens times chunks in a step whose attention is split by chunk."""
_TOKENS, _OUTPUTS, _BLOCKS, _SPLITS, _PARTS = range(5)


@dataclass
class _Turns:
    """A rope's cosines and sines, worked out as sequences grow."""

    table: np.ndarray[tuple[int, int, int], np.dtype[np.float32]]
    known: int = 0


class Step:
    def __init__(self, tokens: int, context: int, threads: int) -> None:
        self.page_bytes = 0
        self._context, self.threads, self._fewest_heads = context, threads, 1 << 30
        self._counts = np.zeros(5, np.int64)
        self._positions = np.zeros(tokens, np.int32)
        self._blocks = np.zeros((tokens, len(Block._fields)), np.int64)
        self._ropes: dict[ops.Rope, _Turns] = {}
        self._pages = np.zeros(0, np.int64)
        self.positions: int = self._positions.ctypes.data
        self.blocks: int = self._blocks.ctypes.data
        self.block_count, self.splits, self.parts = map(self._cell, (_BLOCKS, _SPLITS, _PARTS))

    def count(self, rows: Rows) -> int:
        return self._cell(_TOKENS if rows is Rows.TOKENS else _OUTPUTS)

    def add_layer(self, kv_heads: int, key_width: int, value_width: int) -> Heads:
        """Makes room in every page for one more layer."""
        key_bytes, value_stride = PAGE * 2 * round_up(key_width, 2), 4 * round_up(value_width, 16)
        values = key_bytes + 2 * 4 * PAGE
        heads = Heads(
            kv_heads,
            key_width,
            value_width,
            value_stride,
            start=self.page_bytes,
            head_bytes=values + PAGE // 2 * value_stride,
            key_scales=key_bytes,
            value_scales=key_bytes + 4 * PAGE,
            values=values,
        )
        self.page_bytes += kv_heads * heads.head_bytes
        self._fewest_heads = min(self._fewest_heads, kv_heads)
        return heads

    def turns(self, op: ops.Rope) -> int:
        if op not in self._ropes:
            memory = allocate(self._context * 16 * len(op.frequencies))
            self._ropes[op] = _Turns(memory.view(np.float32).reshape(self._context, 2, -1))
        return int(self._ropes[op].table.ctypes.data)

    def describe(self, spans: Sequence[Span[CpuPage]], tokens: int, outputs: int) -> None:
        self._pages = np.array([page.address for span in spans for page in span.pages], np.int64)
        pages, row, longest = self._pages.ctypes.data, 0, 0
        blocks = []
        for span in spans:
            end = span.start + span.count
            if not 0 <= span.start < end <= min(self._context, PAGE * len(span.pages)):
                raise ValueError(f"positions {span.start} to {end} lie outside the sequence")
            self._positions[row : row + span.count] = np.arange(span.start, end)
            for boundary in range(span.start // BLOCK * BLOCK, end, BLOCK):
                first, last = max(boundary, span.start), min(boundary + BLOCK, end)
                blocks.append((row + first - span.start, last - first, first, pages))
            pages, row, longest = pages + 8 * len(span.pages), row + span.count, max(longest, end)
        if row != tokens and (self._ropes or self.page_bytes):
            raise ValueError(f"the spans hold {row} tokens, and the inputs {tokens}")
        if blocks:
            self._blocks[: len(blocks)] = blocks

        # A few blocks cannot keep all threads evenly busy, unless their chunks are shared out.
        chunks = -(-longest // CHUNK)
        few = len(blocks) * self._fewest_heads < 16 * self.threads and self.threads > 1
        splits = chunks if few and tokens * chunks <= SUMMARY_SLOTS else 1
        self._counts[:] = tokens, outputs, len(blocks), splits, len(blocks) * splits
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
