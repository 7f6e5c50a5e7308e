"""One panel times some tokens, from one template for every type and instruction set.

Each total adds its terms in the order of the row, whatever the tile, so every tile gives the same
bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.bridge import listed
from prism.backends.cpu.kernels.decoding import BlockReader
from prism.backends.cpu.kernels.maths import smaller
from prism.backends.cpu.kernels.staging import (
    F32,
    I32,
    Value,
    Variable,
    keep_order,
    load,
    loop,
    prefetch,
    select,
    splat,
    store,
    when,
)
from prism.backends.cpu.operands import INT8_HALF_SUMS, INT8_SCALE, INT8_SUM, INT16_SCALE, PANEL
from prism.backends.cpu.panels import SHORTS, cells, code_form
from prism.formats import BlockFormat, ElementType, FloatFormat, Format
from prism.graph.fusion import INT8, INT16

# Measured: far enough to cover memory's latency, and near enough to stay in the first cache.
PREFETCH_BYTES = 8192


@dataclass(frozen=True)
class _Ahead:
    """The cache lines to fetch during one block, one at a time: a burst would stall."""

    address: Value
    lines: int
    level: int

    def fetch(self, first: int, last: int, weights: int) -> None:
        """Those that are due with these of the block's weights."""
        keep_order()
        for line in range(self.lines):
            if first <= line * weights // self.lines < last:
                prefetch(self.address + 64 * line, self.level)


def multiply(format: Format, inputs: ElementType, streaming: bool) -> Kernel:
    """A streaming panel comes from memory for a few tokens. Another is in cache, for many."""
    lines = -(-PANEL * format.size // 64)
    sizes: tuple[int, ...]
    if streaming:
        sizes, level = (1, 2, 4), 1
    elif isinstance(format, FloatFormat):
        # A block is one weight, so loads are the limit unless the tile is as tall as it can be.
        sizes, level, lines = (2, 4, 8 if simd.isa().lanes == 16 else 6), 2, 1
    else:
        sizes, level = (2, 4, 6) if simd.has_dot_product() else (2, 4), 2
        lines = min(lines, 8 if format is SHORTS else 4)

    def kernel(
        panel: Value,
        width: Value,
        x: Value,
        stride: Value,
        row_list: Value,
        count: Value,
        out: Value,
        upcoming: Value,
        upcoming_bytes: Value,
    ) -> None:
        """Writes a row of 32 floats for each token, and some spare rows.

        A single pass over the panel fetches just ahead of itself. Several passes share the
        fetching of the `upcoming` panel, so that memory is never idle.
        """
        passes, blocks = (count + sizes[-1] - 1) // sizes[-1], width // format.weights
        if streaming:
            upcoming = select(passes > 1, upcoming, panel + PREFETCH_BYTES)
        share = upcoming_bytes // (passes * blocks)

        for number in loop(passes):
            first = number * sizes[-1]
            left = smaller(count - first, sizes[-1])

            def ahead(block: Value, number: Value = number) -> _Ahead:
                address = upcoming + (number * blocks + block) * share
                return _Ahead(address, lines, level)

            for below, size in zip((0, *sizes), sizes, strict=False):
                with when((left > below) & (left <= size)):
                    tokens = (smaller(first + token, count - 1) for token in range(size))
                    rows = [x + listed(row_list, token) * stride for token in tokens]
                    _tile(
                        format,
                        inputs.weights,
                        panel,
                        blocks,
                        rows,
                        out + first * (4 * PANEL),
                        ahead,
                    )

    return kernel


def _tile(
    format: Format,
    run: int,
    panel: Value,
    blocks: Value,
    rows: list[Value],
    out: Value,
    ahead: Callable[[Value], _Ahead],
) -> None:
    isa = simd.isa()
    # The dot products in flight stay in registers, and leave a quarter of them for the rest.
    lanes = PANEL
    while lanes > isa.lanes and len(rows) * lanes // isa.lanes > isa.registers * 3 // 4:
        lanes //= 2
    for first_row in loop(PANEL, step=lanes):
        tile = _Tile(format, panel, first_row, lanes, rows, ahead)
        if isinstance(format, FloatFormat):
            tile.add_floats(blocks)
        elif format is SHORTS:
            tile.add_shorts(blocks)
        elif run > format.weights:
            tile.add_runs_of_blocks(blocks, run // format.weights)
        else:
            tile.add_blocks_of_runs(blocks, run)
        for token, total in enumerate(tile.totals):
            store(out + 4 * first_row + token * 4 * PANEL, total.get())


@dataclass
class _Tile:
    """Some lanes of a panel times a few rows of input. A run of an input shares one scale."""

    format: Format
    panel: Value
    first_row: Value
    lanes: int
    rows: list[Value]
    ahead: Callable[[Value], _Ahead]

    def __post_init__(self) -> None:
        self.totals = self._zeros()

    def add_floats(self, blocks: Value) -> None:
        assert isinstance(self.format, FloatFormat)
        for block in loop(blocks):
            self.ahead(block).fetch(0, 1, 1)
            weights = self._reader(block).number(self.format.value)
            for total, row in zip(self.totals, self.rows, strict=True):
                total.set(simd.fma(weights, load(F32, row + 4 * block), total.get()))

    def add_shorts(self, blocks: Value) -> None:
        for block in loop(blocks):
            reader, ahead = self._reader(block), self.ahead(block)
            inputs = [row + block * INT16.size for row in self.rows]
            dots = [splat(0, self.lanes, I32) for _ in inputs]
            for pair in cells(SHORTS)[:-1]:
                ahead.fetch(pair.start, pair.stop, 2 * SHORTS.weights)
                weights = reader.cell(pair)
                dots = [
                    simd.dot_shorts(dot, weights, load(I32, x + pair.start))
                    for dot, x in zip(dots, inputs, strict=True)
                ]
            scale = reader.scale(SHORTS.scale, 0)
            self._add_run([x.to(F32) * scale for x in dots], inputs, INT16_SCALE)

    def add_runs_of_blocks(self, blocks: Value, blocks_in_run: int) -> None:
        for first in loop(blocks, step=blocks_in_run):
            sums = self._zeros()
            for block in loop(first + blocks_in_run, first):
                before = [x.get() for x in sums]
                after = _unit(
                    self._reader(block), 0, self._inputs(block), self.ahead(block), before
                )
                for variable, value in zip(sums, after, strict=True):
                    variable.set(value)
            self._add_run([x.get() for x in sums], self._inputs(first))

    def add_blocks_of_runs(self, blocks: Value, run: int) -> None:
        for block in loop(blocks):
            reader, ahead = self._reader(block), self.ahead(block)
            for first in range(0, self.format.weights, run):
                sums: list[Value] = []
                for start in range(first, first + run, INT8.weights):
                    sums = _unit(reader, start, self._inputs(block, start), ahead, sums)
                self._add_run(sums, self._inputs(block, first))

    def _add_run(self, sums: list[Value], inputs: list[Value], scale: int = INT8_SCALE) -> None:
        for total, product, x in zip(self.totals, sums, inputs, strict=True):
            total.set(simd.fma(product, load(F32, x + scale), total.get()))

    def _zeros(self) -> list[Variable]:
        return [Variable(splat(0, self.lanes, F32)) for _ in self.rows]

    def _reader(self, block: Value) -> BlockReader:
        address = self.panel + block * (PANEL * self.format.size)
        return BlockReader(self.format, address, self.first_row, self.lanes)

    def _inputs(self, block: Value, start: int = 0) -> list[Value]:
        offset = block * INT8.row_bytes(self.format.weights) + INT8.row_bytes(start)
        return [row + offset for row in self.rows]


def _unit(
    reader: BlockReader, start: int, inputs: Sequence[Value], ahead: _Ahead, sums: list[Value]
) -> list[Value]:
    """Adds to any sums so far the 32 weights from `start` on, times the bytes of each input."""
    format = reader.format
    assert isinstance(format, BlockFormat)
    form = code_form(format, simd.isa().unsigned_bytes)

    def steps(offset: int) -> Iterator[tuple[Value, Iterator[Value]]]:
        for place in range(offset, offset + format.group, 4):
            ahead.fetch(start + place, start + place + 4, format.weights)
            yield reader.quad(start + place), (load(I32, x + place) for x in inputs)

    def input_sums(half: int) -> list[Value]:
        place = INT8_SUM if format.group == INT8.weights else INT8_HALF_SUMS + 4 * half
        return [splat(load(I32, x + place), reader.lanes) for x in inputs]

    def add(factor: Value, integers: list[Value]) -> list[Value]:
        if not sums:
            return [x.to(F32) * factor for x in integers]
        return [simd.fma(x.to(F32), factor, total) for x, total in zip(integers, sums, strict=True)]

    for half, offset in enumerate(range(0, INT8.weights, format.group)):
        group = (start + offset) // format.group
        dots = simd.dot_bytes([x * form.bias for x in input_sums(half)], steps(offset), form)
        sums = add(reader.scale(format.scale, group), dots)
        if format.minimum:
            sums = add(reader.scale(format.minimum, group), input_sums(half))
    return sums
