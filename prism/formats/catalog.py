"""Every tensor type, declared once. Decoders, packers and kernels all derive from these."""

from prism.formats.blocks import BlockFormat, FloatFormat, Format, Scale
from prism.formats.fields import Bits, Encoding, Integers, Reals, half, strided

# The first arguments are the name, the weights and bytes in a block, and the number in GGUF.
F32 = FloatFormat("F32", 1, 4, 0, Reals((Bits(0, 32),), Encoding.F32))
F16 = FloatFormat("F16", 1, 2, 1, half(0))
BF16 = FloatFormat("BF16", 1, 2, 30, Reals((Bits(0, 16),), Encoding.BF16))

# fmt: off
Q8_0 = BlockFormat(
    "Q8_0", 32, 34, 8,
    codes=Integers((Bits(2, 8),), signed=True),
    scale=Scale(half(0)),
)
Q4_0 = BlockFormat(
    "Q4_0", 32, 18, 2,
    codes=Integers((strided(2, 4, stride=16),), zero=8),
    scale=Scale(half(0)),
)
Q4_1 = BlockFormat(
    "Q4_1", 32, 20, 3,
    codes=Integers((strided(4, 4, stride=16),)),
    scale=Scale(half(0)),
    minimum=Scale(half(2, times=-1)),
)
Q5_0 = BlockFormat(
    "Q5_0", 32, 22, 6,
    codes=Integers((strided(6, 4, stride=16), Bits(2, 1)), zero=16),
    scale=Scale(half(0)),
)
Q5_1 = BlockFormat(
    "Q5_1", 32, 24, 7,
    codes=Integers((strided(8, 4, stride=16), Bits(4, 1))),
    scale=Scale(half(0)),
    minimum=Scale(half(2, times=-1)),
)

# Eight scales and eight minimums of six bits share twelve bytes. The first four of each lie whole
# in a byte. The others have a nibble in the last four bytes, and the two spare bits of the first.
_K_SCALE = Scale(half(0), Integers((
    Bits(4, 4, axes=((4, 8),), step=64), Bits(4, 2, axes=((4, 8),), step=2, shift=4),
)))
_K_MINIMUM = Scale(half(2), Integers((
    Bits(8, 4, axes=((4, 8),), step=36), Bits(8, 2, axes=((4, 8),), step=2, shift=4),
)))
Q4_K = BlockFormat(
    "Q4_K", 256, 144, 12,
    codes=Integers((strided(16, 4, stride=32),)),
    scale=_K_SCALE,
    minimum=_K_MINIMUM,
)
Q5_K = BlockFormat(
    "Q5_K", 256, 176, 13,
    codes=Integers((strided(48, 4, stride=32), strided(16, 1, stride=32))),
    scale=_K_SCALE,
    minimum=_K_MINIMUM,
)
Q6_K = BlockFormat(
    "Q6_K", 256, 210, 14,
    codes=Integers((strided(0, 4, stride=64), strided(128, 2, stride=32)), zero=32),
    scale=Scale(half(208), Integers((Bits(192, 8),), signed=True)),
    group=16,
)
# fmt: on

FORMATS = {value.name: value for value in list(globals().values()) if isinstance(value, Format)}
"""All of the above, by name."""
