"""One panel times some tokens, from one template for every type and instruction set.

Each total adds its terms in the order of the row, whatever the tile, so every tile gives the same
bits.
"""

from collections.abc import Callable, Iterator, Sequence

from prism.backends.cpu.kernels import simd
from prism.backends.cpu.kernels.decoding import BlockReader
from prism.backends.cpu.kernels.maths import smaller
from prism.backends.cpu.kernels.staging import (
    F32,
    I32,
    Value,
    Variable,
    load,
    loop,
    prefetch,
    splat,
    store,
    when,
)
from prism.backends.cpu.operands import INT8_HALF_SUMS, INT8_SCALE, INT8_SUM, PANEL
from prism.backends.cpu.panels import code_form
from prism.formats import BlockFormat, FloatFormat, Format
from prism.graph.fusion import INT8

PREFETCH_BYTES = 2048


def multiply(format: Format, streaming: bool) -> Callable[..., None]:
    """A streaming panel comes from memory for a few tokens. Another is in cache, for many."""
    sizes = (1, 2, 4) if streaming else (2, 4, 6)

    def kernel(
        panel: Value, width: Value, x: Value, stride: Value, count: Value, out: Value
    ) -> None:
        """Writes a row of 32 floats for each token, and some spare rows."""
        for first in loop(count, step=sizes[-1]):
            left = smaller(count - first, sizes[-1])
            for below, size in zip((0, *sizes), sizes, strict=False):
                with when((left > below) & (left <= size)):
                    rows = [x + smaller(first + token, count - 1) * stride for token in range(size)]
                    _tile(format, streaming, panel, width, rows, out + first * (4 * PANEL))

    return kernel


def _tile(
    format: Format, streaming: bool, panel: Value, width: Value, rows: list[Value], out: Value
) -> None:
    isa = simd.isa()
    # The dot products in flight stay in registers, and leave a quarter of them for the rest.
    lanes = PANEL
    while lanes > isa.lanes and len(rows) * lanes // isa.lanes > isa.registers * 3 // 4:
        lanes //= 2

    for first_row in loop(PANEL, step=lanes):
        totals = [Variable(splat(0, lanes, F32)) for _ in rows]
        for block in loop(width // format.weights):
            reader = BlockReader(format, panel + block * (PANEL * format.size), first_row, lanes)
            lines = range(0, PANEL * format.size if streaming else 0, 64)
            if isinstance(format, FloatFormat):
                _fetch_ahead(reader, lines)
                weights = reader.number(format.value)
                for total, row in zip(totals, rows, strict=True):
                    total.set(simd.fma(weights, load(F32, row + 4 * block), total.get()))
                continue
            units = format.weights // INT8.weights
            for unit in range(units):
                _fetch_ahead(reader, lines[unit * len(lines) // units :][: -(-len(lines) // units)])
                inputs = [row + block * (units * INT8.size) + unit * INT8.size for row in rows]
                products = _unit(reader, unit * INT8.weights, inputs)
                for total, product, x in zip(totals, products, inputs, strict=True):
                    total.set(simd.fma(product, load(F32, x + INT8_SCALE), total.get()))
        for token, total in enumerate(totals):
            store(out + 4 * first_row + token * 4 * PANEL, total.get())


def _fetch_ahead(reader: BlockReader, lines: range) -> None:
    for line in lines:
        prefetch(reader.address + (line + PREFETCH_BYTES))


def _unit(reader: BlockReader, start: int, inputs: Sequence[Value]) -> list[Value]:
    """The 32 weights from `start` on, times one group of each input, less the input's scale."""
    format = reader.format
    assert isinstance(format, BlockFormat)
    form = code_form(format, simd.isa().unsigned_bytes)

    def steps(offset: int) -> Iterator[tuple[Value, Iterator[Value]]]:
        for place in range(offset, offset + format.group, 4):
            yield reader.quad(start + place), (load(I32, x + place) for x in inputs)

    products: list[Value] = []
    for half, offset in enumerate(range(0, INT8.weights, format.group)):
        sums = INT8_SUM if format.group == INT8.weights else INT8_HALF_SUMS + 4 * half
        unbiased = [splat(load(I32, x + sums), reader.lanes) * form.bias for x in inputs]
        dots = [dot.to(F32) for dot in simd.dot_bytes(unbiased, steps(offset), form)]
        group = (start + offset) // format.group
        scale = reader.scale(format.scale, group)
        if products:
            products = [simd.fma(dot, scale, x) for dot, x in zip(dots, products, strict=True)]
        else:
            products = [dot * scale for dot in dots]
        if format.minimum:
            minimum = reader.scale(format.minimum, group)
            products = [
                simd.fma(minimum, splat(load(I32, x + sums), reader.lanes).to(F32), product)
                for x, product in zip(inputs, products, strict=True)
            ]
    return products
