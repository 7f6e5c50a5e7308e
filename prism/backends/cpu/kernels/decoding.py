"""Reads any declared type from a panel: each lane decodes its own row."""

from functools import reduce
from operator import or_

from llvmlite import ir

from prism.backends.cpu.kernels import simd
from prism.backends.cpu.kernels.staging import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Value,
    constant_bytes,
    load,
    loop,
    select,
    splat,
    stack_bytes,
    store,
)
from prism.backends.cpu.operands import PANEL
from prism.backends.cpu.panels import cells, code_form
from prism.formats import BlockFormat, Format
from prism.formats.blocks import Scale
from prism.formats.codes import Codebook
from prism.formats.fields import Bits, Encoding, Integers, Planes, Reals, width_of

EACH_BYTE = 0x01010101


def locate(format: Format, plane: Bits, index: int) -> tuple[range, int]:
    """The cell that holds a value, and its first bit there."""
    position = plane.position(index)
    cell = next(cell for cell in cells(format) if position // 8 in cell)
    assert position + plane.width <= 8 * cell.stop, "a value spans two cells"
    return cell, position - 8 * cell.start


def _move(x: Value, source: int, target: int) -> Value:
    return x >> (source - target) if source > target else x << (target - source)


class BlockReader:
    """One block of a panel, for `lanes` rows from `first_row` on."""

    def __init__(
        self, format: Format, address: Value, first_row: Operand = 0, lanes: int = PANEL
    ) -> None:
        self.format, self.address, self.first_row, self.lanes = format, address, first_row, lanes
        self._entries: dict[int, Value] = {}
        self._looked_up: Value | None = None
        self._block_scales: dict[Reals, Value] = {}

    def cell(self, cell: range) -> Value:
        address = self.address + self.first_row * len(cell) + PANEL * cell.start
        return load(ir.IntType(8 * len(cell)), address, self.lanes).to(I32, signed=False)

    def raw(self, planes: Planes, index: int) -> Value:
        parts = []
        for number, plane in enumerate(planes):
            cell, shift = locate(self.format, plane, index)
            target = width_of(planes[:number])
            mask = ((1 << plane.width) - 1) << target
            parts.append(_move(self.cell(cell), shift, target) & mask)
        return reduce(or_, parts)

    def number(self, field: Integers | Reals, index: int = 0) -> Value:
        raw = self.raw(field.planes, index)
        if isinstance(field, Reals):
            value = _real(raw, field.encoding)
            return value if field.times == 1 else value * field.times
        if field.signed:
            spare = 32 - width_of(field.planes)
            raw = (raw << spare).signed_shift(spare)
        return (raw * field.step - field.zero).to(F32)

    def scale(self, scale: Scale, group: int) -> Value:
        if scale.block and scale.block not in self._block_scales:
            self._block_scales[scale.block] = self.number(scale.block)
        factors = [self._block_scales[scale.block]] if scale.block else []
        if scale.groups:
            factors.append(self.number(scale.groups, group))
        return reduce(Value.__mul__, factors)

    def quad(self, index: int) -> Value:
        """Codes `index` to `index + 3` in the four bytes of each lane, in their `CodeForm`."""
        assert isinstance(self.format, BlockFormat)
        codes, bias = self.format.codes, code_form(self.format, simd.isa().unsigned_bytes).bias
        if isinstance(codes, Codebook):
            return self._codebook_quad(codes, index, bias)
        assert isinstance(codes, Integers)
        parts = []
        for number, plane in enumerate(codes.planes):
            cell, shift = locate(self.format, plane, index)
            assert plane.position(index + 3) == plane.position(index) + 24
            target = width_of(codes.planes[:number]) + codes.step.bit_length() - 1
            part = _move(self.cell(cell), shift, target)
            if plane.axes:  # Otherwise each value has its byte to itself.
                part &= (((1 << plane.width) - 1) << target) * EACH_BYTE
            parts.append(part)
        raw = reduce(or_, parts)
        return simd.look_up_bytes([x + bias for x in codes.table], raw) if codes.table else raw

    def _entry(self, book: Codebook, number: int) -> Value:
        """A nibble in each byte. With eight weights to an entry, each quad has two bits of each."""
        if number in self._entries:
            return self._entries[number]
        levels = book.entries
        nibbles = levels if book.run == 4 else levels[:, :4] | levels[:, 4:] << 2
        if simd.can_permute(len(nibbles), self.lanes):
            table = (nibbles << [0, 8, 4, 12]).sum(axis=1)
            found = simd.permute_shorts(table, self.raw(book.index, number))
            self._entries[number] = found & 0x0F0F | found << 12 & 0x0F0F0000
            return self._entries[number]
        if self._looked_up is None:
            self._looked_up = self._look_up_block(
                book, constant_bytes(nibbles.astype("u1").tobytes())
            )
        return load(I32, self._looked_up + 4 * number * self.lanes, self.lanes)

    def _look_up_block(self, book: Codebook, table: Value) -> Value:
        """Plain loads beat a gather, if they run far enough ahead of the vectors that read them."""
        count = self.format.weights // book.run * self.lanes
        indices, entries = stack_bytes(2 * count), stack_bytes(4 * count)
        for number in range(count // self.lanes):
            store(indices + 2 * number * self.lanes, self.raw(book.index, number).to(I16))
        for first in loop(count, step=16):
            source, destination = indices + 2 * first, entries + 4 * first
            for step in range(16):
                index = load(I16, source + 2 * step).to(I64, signed=False)
                store(destination + 4 * step, load(I32, table + 4 * index))
        return entries

    def _codebook_quad(self, book: Codebook, index: int, bias: int) -> Value:
        octet, half = divmod(index // 4, 2)
        numbers = range(16) if book.run == 4 else [nibble >> 2 * half & 3 for nibble in range(16)]
        top = bias + (book.nudges is not None)
        table = [top + book.levels[number % len(book.levels)] for number in numbers]
        quad = simd.look_up_bytes(table, self._entry(book, index // book.run))

        if book.nudges:
            return select(self.raw((book.nudges,), octet).equals(0), quad, quad - 2 * EACH_BYTE)
        assert book.signs
        signs = self.raw((book.signs,), octet)
        if book.signs.width == 7:
            signs |= simd.odd_parity(signs) << 7
        copies = signs.bits_as(I8).shuffle([byte & -4 for byte in range(4 * self.lanes)])
        own_bit = splat(0x08040201 << 4 * half, self.lanes, I32).bits_as(I8)
        codes = quad.bits_as(I8)
        return select((copies & own_bit).equals(own_bit), 2 * bias - codes, codes).bits_as(I32)


def _real(raw: Value, encoding: Encoding) -> Value:
    match encoding:
        case Encoding.F32:
            return raw.bits_as(F32)
        case Encoding.F16:
            return simd.half_to_float(raw)
        case Encoding.BF16:
            return (raw << 16).bits_as(F32)
        case Encoding.E4M3:
            bits = raw.to(I8).to(I16) << 7 & 0xBFFF
            return simd.half_to_float(select((bits & 0x3F80).equals(0x3F80), 0x7E00, bits)) * 256.0
        case Encoding.UE4M3:
            return simd.half_to_float(select(raw.equals(0x7F), 0, raw & 0x7F) << 7) * 256.0
        case Encoding.POWER:
            return select(raw < 2, (raw + 1) << 21, (raw - 1) << 23).bits_as(F32)
