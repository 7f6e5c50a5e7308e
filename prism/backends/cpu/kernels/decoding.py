"""Reads any declared type from a panel: each lane decodes its own row."""

from functools import reduce
from operator import or_

from llvmlite import ir

from prism.backends.cpu.kernels import simd
from prism.backends.cpu.kernels.staging import F32, I32, Operand, Value, load, splat
from prism.backends.cpu.operands import PANEL
from prism.backends.cpu.panels import cells, code_form
from prism.formats import BlockFormat, Format
from prism.formats.blocks import Scale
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
        if isinstance(field, Integers):
            spare = 32 - width_of(field.planes)
            return ((raw << spare).signed_shift(spare) if field.signed else raw - field.zero).to(
                F32
            )
        match field.encoding:
            case Encoding.F32:
                value = raw.bits_as(F32)
            case Encoding.F16:
                value = simd.half_to_float(raw)
            case Encoding.BF16:
                value = (raw << 16).bits_as(F32)
        return value if field.times == 1 else value * field.times

    def scale(self, scale: Scale, group: int) -> Value:
        factors = [self.number(scale.block)] if scale.block else []
        if scale.groups:
            factors.append(self.number(scale.groups, group))
        return reduce(Value.__mul__, factors)

    def quad(self, index: int) -> Value:
        """Codes `index` to `index + 3` in the four bytes of each lane, in their `CodeForm`."""
        assert isinstance(self.format, BlockFormat)
        codes = self.format.codes
        parts = []
        for number, plane in enumerate(codes.planes):
            cell, shift = locate(self.format, plane, index)
            assert plane.position(index + 3) == plane.position(index) + 24
            target = width_of(codes.planes[:number])
            part = _move(self.cell(cell), shift, target)
            if plane.axes:  # Otherwise each value has its byte to itself.
                part &= (((1 << plane.width) - 1) << target) * EACH_BYTE
            parts.append(part)
        form = code_form(self.format, simd.isa().unsigned_bytes)
        assert form.bias == codes.zero
        return splat(reduce(or_, parts), self.lanes)
