"""Kernels that change the form of weights: file rows to a panel, to a wide panel, to one row."""

from collections.abc import Sequence

from llvmlite import ir

from prism.backends.cpu import panels
from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.decoding import BlockReader, locate
from prism.backends.cpu.kernels.maths import TINY, larger_magnitude, round_to_integer, smaller
from prism.backends.cpu.kernels.staging import (
    F32,
    I16,
    I32,
    Value,
    Variable,
    lanewise,
    load,
    loop,
    prefetch,
    splat,
    stack_bytes,
    store,
    when,
)
from prism.backends.cpu.operands import PANEL
from prism.backends.cpu.panels import SHORTS
from prism.formats import BlockFormat, FloatFormat, Format
from prism.formats.codes import Trits
from prism.formats.fields import Bits, Integers

_EXPONENT = 0x7F800000


def pack(format: Format) -> Kernel:
    target = panels.packed(format, simd.isa().unsigned_bytes)

    def kernel(rows: Value, row_bytes: Value, count: Value, panel: Value) -> None:
        """With fewer rows than a panel, the other lanes hold anything."""
        for block in loop(row_bytes // format.size):
            destination = panel + block * (PANEL * target.size)
            interleaved = destination if target is format else stack_bytes(PANEL * format.size)
            _interleave(panels.cells(format), rows, row_bytes, count, block, interleaved)
            if target is not format:
                _recode(BlockReader(format, interleaved), target, destination)

    return kernel


def pack_shorts(format: FloatFormat) -> Kernel:
    *pairs, scale_cell = panels.cells(SHORTS)

    def kernel(rows: Value, row_bytes: Value, count: Value, panel: Value) -> None:
        """The floats move to where their codes will be, and are rounded there."""
        for block in loop(row_bytes // pairs[-1].stop):
            first = panel + block * (PANEL * SHORTS.size)
            _interleave(pairs, rows, row_bytes, count, block, first)
            end = first + PANEL * scale_cell.start
            largest, squares = (Variable(splat(TINY, PANEL, F32)) for _ in range(2))
            for address in loop(end, first, 4 * PANEL):
                for x in floats(address):
                    largest.set(larger_magnitude(largest.get(), x))
                    squares.set(simd.fma(x, x, squares.get()))
            # Codes stay under 2**15, and their length under 2**16 with room for rounding.
            size = larger_magnitude(largest.get(), lanewise("sqrt", squares.get()) * 0.501)
            scale = (size.bits_as(I32) & _EXPONENT).bits_as(F32) * 2.0**-14
            store(end, (scale.bits_as(I32) >> 16).to(I16))
            for address in loop(end, first, 4 * PANEL):
                low, high = (round_to_integer(x, 1.0 / scale) for x in floats(address))
                store(address, low & 0xFFFF | high << 16)

    def floats(pair: Value) -> list[Value]:
        return [BlockReader(SHORTS, pair).number(format.value, index) for index in (0, 1)]

    return kernel


def _interleave(
    cells: Sequence[range], rows: Value, row_bytes: Value, count: Value, block: Value, out: Value
) -> None:
    size = cells[-1].stop
    # Hardware does not follow 32 short strides, so fetch the next panel's rows in order.
    with when(count > PANEL):
        for line in range(0, PANEL * size, 64):
            prefetch(rows + PANEL * (row_bytes + block * size) + line, level=2)
    for row in loop(smaller(count, PANEL)):
        source = rows + row * row_bytes + block * size
        for cell in cells:
            value = load(ir.IntType(8 * len(cell)), source + cell.start)
            store(out + row * len(cell) + PANEL * cell.start, value)


def _recode(reader: BlockReader, target: Format, destination: Value) -> None:
    source = reader.format
    assert isinstance(source, BlockFormat)
    assert isinstance(target, BlockFormat)
    recoded: dict[range, Value] = {}

    def put(plane: Bits, index: int, value: Value) -> None:
        cell, shift = locate(target, plane, index)
        recoded[cell] = recoded[cell] | value << shift if cell in recoded else value << shift

    if isinstance(source.codes, Trits):
        put(target.scale.planes[0], 0, reader.raw(source.scale.planes, 0))
        for index, (byte, factor) in enumerate(source.codes.places):
            digit = (reader.raw((Bits(byte, 8),), 0) * factor & 255) * 3 >> 8
            put(target.codes.planes[0], index, digit)
    elif source.codes.values != target.codes.values:
        for index in range(0, source.weights, 4):
            cell, _ = locate(target, target.codes.planes[0], index)
            recoded[cell] = reader.cell(cell) ^ 0x80808080
    else:
        for old, new in zip(source.codes.planes, target.codes.planes, strict=True):
            for index in range(source.weights if old != new else 0):
                put(new, index, reader.raw((old,), index))
    for cell in panels.cells(target):
        value = recoded[cell] if cell in recoded else reader.cell(cell)
        store(destination + PANEL * cell.start, value.to(ir.IntType(8 * len(cell))))


def widen(format: Format) -> Kernel:
    """From a panel of the packed type `format`."""
    target = panels.wide(format, simd.isa().unsigned_bytes)

    def kernel(panel: Value, width: Value, wide: Value) -> None:
        lanes = min(PANEL, 2 * simd.isa().lanes)
        for block in loop(width // format.weights):
            address = panel + block * (PANEL * format.size)
            for line in range(0, PANEL * format.size, 64):
                prefetch(address + line + 4096)
            for row in loop(PANEL, step=lanes):
                start = wide + block * panels.panel_bytes(target, format.weights) + 4 * row
                _widen_block(BlockReader(format, address, row, lanes), target, start)

    return kernel


def _widen_block(reader: BlockReader, target: Format, destination: Value) -> None:
    format = reader.format
    if isinstance(format, FloatFormat):
        store(destination, reader.number(format.value))
        return
    assert isinstance(format, BlockFormat)
    assert isinstance(target, BlockFormat)
    for index in range(0, format.weights, 4):
        unit, place = divmod(index, target.weights)
        block = destination + unit * PANEL * target.size
        store(block + PANEL * place, reader.quad(index))
        for old, new in ((format.scale, target.scale), (format.minimum, target.minimum)):
            if old and new and index % format.group == 0:
                cell, _ = locate(target, new.planes[0], place // format.group)
                store(block + PANEL * cell.start, reader.scale(old, index // format.group))


def read_row(format: Format) -> Kernel:
    """From a panel of the wide type `format`."""

    def kernel(panel: Value, row: Value, width: Value, out: Value) -> None:
        for block in loop(width // format.weights):
            reader = BlockReader(format, panel + block * (PANEL * format.size), row, lanes=1)
            destination = out + block * (4 * format.weights)
            if isinstance(format, FloatFormat):
                store(destination, reader.number(format.value))
                continue
            assert isinstance(format, BlockFormat)
            assert isinstance(format.codes, Integers)
            for index in range(0, format.weights, 4):
                codes = reader.quad(index).bits_as(ir.IntType(8)).to(I32, format.codes.signed)
                group = index // format.group
                values = (codes - format.codes.zero).to(F32) * reader.scale(format.scale, group)[0]
                if format.minimum:
                    values -= reader.scale(format.minimum, group)[0]
                store(destination + 4 * index, values)

    return kernel
