"""One panel times some tokens, from one template for every type and instruction set.

Each total adds its terms in the order of the row, whatever the tile, so every tile gives the same
bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prism.backends.cpu.kernels import simd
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
from prism.backends.cpu.operands import INT8_HALF_SUMS, INT8_SCALE, INT8_SUM, PANEL
from prism.backends.cpu.panels import code_form
from prism.formats import BlockFormat, ElementType, FloatFormat, Format
from prism.graph.fusion import INT8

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


def multiply(format: Format, inputs: ElementType, streaming: bool) -> Callable[..., None]:
    """A streaming panel comes from memory for a few tokens. Another is in cache, for many."""
    lines = -(-PANEL * format.size // 64)
    sizes: tuple[int, ...]
    if streaming:
        sizes, level = (1, 2, 4), 1
    else:
        sizes, level, lines = (2, 4, 6) if simd.has_dot_product() else (2, 4), 2, min(lines, 4)

    def kernel(
        panel: Value,
        width: Value,
        x: Value,
        stride: Value,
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
                    rows = [x + smaller(first + token, count - 1) * stride for token in range(size)]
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

    def zeros() -> list[Variable]:
        return [Variable(splat(0, lanes, F32)) for _ in rows]

    def inputs(block: Value, unit: int = 0) -> list[Value]:
        units = format.weights // INT8.weights
        return [row + block * (units * INT8.size) + unit * INT8.size for row in rows]

    def add_run(totals: list[Variable], sums: list[Value], groups: list[Value]) -> None:
        for total, product, x in zip(totals, sums, groups, strict=True):
            total.set(simd.fma(product, load(F32, x + INT8_SCALE), total.get()))

    for first_row in loop(PANEL, step=lanes):

        def reader(block: Value, first_row: Value = first_row) -> BlockReader:
            return BlockReader(format, panel + block * (PANEL * format.size), first_row, lanes)

        totals = zeros()
        if isinstance(format, FloatFormat):
            for block in loop(blocks):
                ahead(block).fetch(0, 1, 1)
                weights = reader(block).number(format.value)
                for total, row in zip(totals, rows, strict=True):
                    total.set(simd.fma(weights, load(F32, row + 4 * block), total.get()))
        elif run > format.weights:
            for first in loop(blocks, step=run // format.weights):
                sums = zeros()
                for block in loop(first + run // format.weights, first):
                    added = _unit(
                        reader(block), 0, inputs(block), ahead(block), [x.get() for x in sums]
                    )
                    for variable, value in zip(sums, added, strict=True):
                        variable.set(value)
                add_run(totals, [x.get() for x in sums], inputs(first))
        else:
            for block in loop(blocks):
                source, fetcher, products = reader(block), ahead(block), list[Value]()
                for unit, start in enumerate(range(0, format.weights, INT8.weights)):
                    products = _unit(source, start, inputs(block, unit), fetcher, products)
                    if (start + INT8.weights) % run == 0:
                        add_run(totals, products, inputs(block, unit))
                        products = []
        for token, total in enumerate(totals):
            store(out + 4 * first_row + token * 4 * PANEL, total.get())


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
