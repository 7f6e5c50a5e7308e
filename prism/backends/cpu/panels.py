"""How weights lie in memory for the kernels.

A panel is 32 rows with their blocks interleaved: a block is cut into cells of up to four bytes,
and the 32 copies of each cell lie side by side. One vector load then gives every row's cell, each
lane decodes its own row by the type's declaration, and nothing is ever summed across lanes.
A panel is as large as its rows were in the file, unless their codes were in base 3 or they
became `SHORTS`.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from prism.backends.cpu.operands import PANEL
from prism.formats import F32, BlockFormat, FloatFormat, Format
from prism.formats.blocks import Scale
from prism.formats.codes import Codebook, Trits
from prism.formats.fields import Bits, Encoding, Integers, Reals, half, strided

SHORTS = BlockFormat(
    "shorts",
    weights=32,
    size=66,
    id=-1,
    codes=Integers((Bits(0, 16),), signed=True),
    scale=Scale(Reals((Bits(64, 16),), Encoding.BF16)),
)
"""16-bit floats in fixed point. The scale is a power of two, so most of them lose nothing."""


@dataclass(frozen=True)
class CodeForm:
    """Codes as the dot product takes them: bytes that hold the code plus `bias`."""

    bias: int
    largest: int
    signed: bool = False


def code_form(format: BlockFormat, unsigned_bytes: bool) -> CodeForm:
    low, high = min(format.codes.values), max(format.codes.values)
    bias = 1 << (-low - 1).bit_length() if low < 0 else 0
    if high + bias < 128 or unsigned_bytes:
        return CodeForm(bias, high + bias)
    return CodeForm(0, 128, signed=True)


@cache
def cells(format: Format) -> tuple[range, ...]:
    """A block's bytes in runs of four, two or one, none of which spans the start of a field."""
    found = []
    for start, end in pairwise(sorted({0, format.size, *(x.offset for x in format.planes)})):
        for size in (4, 2, 1):
            while start + size <= end:
                found.append(range(start, start + size))
                start += size
    return tuple(found)


@cache
def packed(format: Format, unsigned_bytes: bool) -> Format:
    """The type of a panel's blocks: four neighbouring codes are the same bits of four bytes."""
    if not isinstance(format, BlockFormat):
        return format
    codes = format.codes
    if isinstance(codes, Codebook):
        return format
    if isinstance(codes, Trits):
        # Digits are too slow to extract in a tile, so they take two bits each.
        size, codes = 2 + format.weights // 4, Integers((Bits(2, 2),), zero=1)
        return packed(replace(format, size=size, codes=codes, scale=Scale(half(0))), unsigned_bytes)
    # The longer the stride, the more codes share one shift.
    planes = tuple(
        plane
        if plane.axes or plane.width == 8
        else strided(plane.offset, plane.width, stride=min(32, format.weights * plane.width // 8))
        for plane in codes.planes
    )
    codes = (
        Integers(planes, zero=128)
        if codes.signed and unsigned_bytes
        else replace(codes, planes=planes)
    )
    return format if codes == format.codes else replace(format, name=f"{format}p", codes=codes)


@cache
def wide(format: Format, unsigned_bytes: bool) -> Format:
    """The same weights with nothing left to decode. Many types share one of these."""
    if isinstance(format, FloatFormat):
        return F32
    assert isinstance(format, BlockFormat)
    form, groups = code_form(format, unsigned_bytes), 32 // format.group
    # Only an instruction set that sums in 16 bits gains from knowing that codes are small.
    bits = 8 if unsigned_bytes else form.largest.bit_length()
    codes = Integers((Bits(0, bits, step=8),), zero=form.bias, signed=form.signed)
    scale, minimum = (
        Scale(groups=Reals((Bits(32 + 4 * groups * index, 32),), Encoding.F32)) for index in (0, 1)
    )
    has_minimum = format.minimum is not None
    return BlockFormat(
        f"wide({bits} bits, {form.bias}, {form.signed}, {format.group}, {has_minimum})",
        weights=32,
        size=32 + 4 * groups * (1 + has_minimum),
        id=-1,
        codes=codes,
        scale=scale,
        minimum=minimum if has_minimum else None,
        group=format.group,
    )


def panel_bytes(format: Format, width: int) -> int:
    return PANEL * format.row_bytes(width)
