"""Every tensor type, declared once. Decoders, packers and kernels all derive from these."""

from prism.formats.blocks import BlockFormat, FloatFormat, Format, Scale
from prism.formats.codes import Codebook, Trits
from prism.formats.fields import Bits, Encoding, Integers, Reals, half, strided

# The first arguments are the name, the weights and bytes in a block, and the number in GGUF.
F32 = FloatFormat("F32", 1, 4, 0, Reals((Bits(0, 32),), Encoding.F32))
F16 = FloatFormat("F16", 1, 2, 1, half(0))
BF16 = FloatFormat("BF16", 1, 2, 30, Reals((Bits(0, 16),), Encoding.BF16))
F8_E4M3 = FloatFormat("F8_E4M3", 1, 1, 43, Reals((Bits(0, 8),), Encoding.E4M3))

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

Q2_K = BlockFormat(
    "Q2_K", 256, 84, 10,
    codes=Integers((strided(16, 2, stride=32),)),
    scale=Scale(half(80), Integers((Bits(0, 4, step=8),))),
    minimum=Scale(half(82), Integers((Bits(0, 4, step=8, shift=4),))),
    group=16,
)
Q3_K = BlockFormat(
    "Q3_K", 256, 110, 11,
    codes=Integers((strided(32, 2, stride=32), strided(0, 1, stride=32)), zero=4),
    scale=Scale(
        half(108), Integers((strided(96, 4, stride=8), strided(104, 2, stride=4)), zero=32)
    ),
    group=16,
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

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_NL = BlockFormat(
    "IQ4_NL", 32, 18, 20,
    codes=Integers((strided(2, 4, stride=16),), table=_NONLINEAR),
    scale=Scale(half(0)),
)
IQ4_XS = BlockFormat(
    "IQ4_XS", 256, 136, 23,
    codes=Integers((strided(8, 4, stride=16),), table=_NONLINEAR),
    scale=Scale(half(0), Integers((Bits(4, 4), Bits(2, 2)), zero=32)),
)

# Four-bit floats, doubled to make them whole. The scales are halved to match.
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = BlockFormat(
    "MXFP4", 32, 17, 39,
    codes=Integers((strided(1, 4, stride=16),), table=_E2M1),
    scale=Scale(Reals((Bits(0, 8),), Encoding.POWER)),
)
NVFP4 = BlockFormat(
    "NVFP4", 64, 36, 40,
    codes=Integers((strided(4, 4, stride=8),), table=_E2M1),
    scale=Scale(groups=Reals((Bits(0, 8),), Encoding.UE4M3, times=0.5)),
    group=16,
)


def _odd(plane: Bits) -> Integers:
    return Integers((plane,), step=2, zero=-1)


IQ2_XXS = BlockFormat(
    "IQ2_XXS", 256, 66, 16,
    codes=Codebook(
        "IQ2_XXS", run=8, levels=(8, 25, 43),
        index=(Bits(2, 8, axes=((4, 8),), step=64),),
        signs=Bits(6, 7, axes=((4, 7),), step=64),
    ),
    scale=Scale(half(0, times=1 / 8), _odd(Bits(6, 4, step=64, shift=28))),
)
IQ2_XS = BlockFormat(
    "IQ2_XS", 256, 74, 17,
    codes=Codebook(
        "IQ2_XS", run=8, levels=(8, 25, 43),
        index=(Bits(2, 9, step=16),),
        signs=Bits(2, 7, step=16, shift=9),
    ),
    scale=Scale(half(0, times=1 / 8), _odd(Bits(66, 4))),
    group=16,
)
IQ2_S = BlockFormat(
    "IQ2_S", 256, 82, 22,
    codes=Codebook(
        "IQ2_S", run=8, levels=(8, 25, 43), index=(Bits(2, 8), Bits(66, 2)), signs=Bits(34, 8)
    ),
    scale=Scale(half(0, times=1 / 8), _odd(Bits(74, 4))),
    group=16,
)
IQ3_XXS = BlockFormat(
    "IQ3_XXS", 256, 98, 18,
    codes=Codebook(
        "IQ3_XXS", run=4, levels=(4, 12, 20, 28, 36, 44, 52, 62),
        index=(Bits(2, 8),),
        signs=Bits(66, 7, axes=((4, 7),), step=32),
    ),
    scale=Scale(half(0, times=1 / 4), _odd(Bits(66, 4, step=32, shift=28))),
)
IQ3_S = BlockFormat(
    "IQ3_S", 256, 110, 21,
    codes=Codebook(
        "IQ3_S", run=4, levels=(1, 3, 5, 7, 9, 11, 13, 15),
        index=(Bits(2, 8), Bits(66, 1)),
        signs=Bits(74, 8),
    ),
    scale=Scale(half(0), _odd(Bits(106, 4))),
)
# These weights are -1, 0 or 1, give or take an eighth. Counting in eighths keeps them whole.
IQ1_S = BlockFormat(
    "IQ1_S", 256, 50, 19,
    codes=Codebook(
        "IQ1_S", run=8, levels=(-8, 0, 8),
        index=(Bits(2, 8), Bits(34, 3, axes=((4, 3),), step=16)),
        nudges=Bits(34, 1, axes=((4, 0),), step=16, shift=15),
    ),
    scale=Scale(half(0, times=1 / 8), _odd(Bits(34, 3, step=16, shift=12))),
)
IQ1_M = BlockFormat(
    "IQ1_M", 256, 56, 29,
    codes=Codebook(
        "IQ1_S", run=8, levels=(-8, 0, 8),
        index=(Bits(0, 8), Bits(32, 3, step=4)),
        nudges=Bits(32, 1, step=4, shift=3),
    ),
    scale=Scale(
        Reals(tuple(Bits(48, 4, shift=shift) for shift in (12, 28, 44, 60)), Encoding.F16, 1 / 8),
        _odd(Bits(48, 3, axes=((4, 3),), step=16)),
    ),
    group=16,
)

TQ1_0 = BlockFormat(
    "TQ1_0", 256, 54, 34, Trits(((0, 32, 5), (32, 16, 5), (48, 4, 4))), Scale(half(52))
)
TQ2_0 = BlockFormat(
    "TQ2_0", 256, 66, 35, Integers((strided(0, 2, stride=32),), zero=1), Scale(half(64))
)
Q1_0 = BlockFormat("Q1_0", 128, 18, 41, Integers((Bits(2, 1),), step=2, zero=1), Scale(half(0)))
Q2_0 = BlockFormat("Q2_0", 64, 18, 42, Integers((Bits(2, 2),), zero=1), Scale(half(0)))

# PrismML's own types. Its early files give Q2_0's number to blocks of 128.
PQ2_0 = BlockFormat("PQ2_0", 128, 34, 142, Q2_0.codes, Q2_0.scale)
Q2_0_LEGACY = BlockFormat("Q2_0_LEGACY", 128, 34, 42, Q2_0.codes, Q2_0.scale)
PTQ1_0 = BlockFormat(
    "PTQ1_0", 128, 28, 143, Trits(((0, 16, 5), (16, 8, 5), (24, 2, 4))), Scale(half(26))
)
# fmt: on

FORMATS = {value.name: value for value in list(globals().values()) if isinstance(value, Format)}
"""All of the above, by name."""
