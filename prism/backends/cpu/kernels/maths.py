"""Reductions and elementary functions on vectors, each with one fixed order of operations."""

import math
from collections.abc import Callable, Sequence

from prism.backends.cpu.kernels.simd import fma
from prism.backends.cpu.kernels.staging import F32, I32, Operand, Value, lanewise, select, splat
from prism.graph.ops import Activation

LANES = 32
"""Of the vectors in row-wise code, on any instruction set. It is one group of `INT8`."""
LOG2_E = math.log2(math.e)
TINY = 1e-30
"""A floor for divisors."""
FULL_SCALE = 32767.0
"""The largest short. A vector of this length, times one under twice as long, fits 32 bits."""

# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23
# 2**x on [-0.5, 0.5], lowest power first: a Chebyshev fit, within 2e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151272, 0.00132647272)
_ROUGH_EXP2 = (1.0, 0.693121045, 0.24022349, 0.0559219758, 0.00966636852)  # Within 4e-6.


def larger(a: Value, b: Operand) -> Value:
    """Keeps a NaN in `a`."""
    return select(a < b, b, a)


def larger_magnitude(a: Value, b: Value) -> Value:
    """The larger absolute value. As integers NaN is the largest, so it is never lost."""
    return larger(a.bits_as(I32) & 0x7FFFFFFF, b.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)


def smaller(a: Value, b: Operand) -> Value:
    return select(a > b, b, a)


def fold(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combines the lanes by halves."""
    while x.lanes > 1:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x[0]


def round_to_integer(x: Value, factor: Value) -> Value:
    """The low 22 bits of each lane hold x * factor, rounded to even, in two's complement."""
    return fma(x, factor, _ROUNDER).bits_as(I32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = splat(coefficients[-1], x.lanes, F32)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exp2(x: Value, rough: bool = False) -> Value:
    """Exactly 0 from -127 down, so a mask of -inf leaves nothing. `x` must be at most 127."""
    x = larger(x, -127.0)
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    power = _polynomial(fraction, _ROUGH_EXP2 if rough else _EXP2)
    return power * (shifted.bits_as(I32) << 23).bits_as(F32)


def tanh(x: Value) -> Value:
    """Near 0 the quotient would cancel, so a series takes over."""
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
    quotient = 1.0 - 2.0 / (1.0 + exp2(smaller(x * (2 * LOG2_E), 126.0)))
    return select(x * x < 0.04, series, quotient)


def activate(x: Value, function: Activation) -> Value:
    def one_plus_exp_minus(y: Value) -> Value:
        return 1.0 + exp2(smaller(y * -LOG2_E, 126.0))

    match function:
        case Activation.RELU:
            return larger(x, 0.0)
        case Activation.GELU:
            return x / one_plus_exp_minus(x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
        case Activation.SILU:
            return x / one_plus_exp_minus(x)
        case Activation.SIGMOID:
            return 1.0 / one_plus_exp_minus(x)
        case Activation.TANH:
            return tanh(x)
        case Activation.SOFTPLUS:
            # log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1.
            small = exp2(lanewise("fabs", x) * -LOG2_E)
            ratio = small / (2.0 + small)
            series = _polynomial(ratio * ratio, [2 / power for power in range(1, 15, 2)])
            return fma(ratio, series, larger(x, 0.0))
        case Activation.CLIPPED_SWISH:
            return smaller(x, 7.0) / one_plus_exp_minus(smaller(x, 7.0) * 1.702)
        case Activation.CLIPPED_PLUS_ONE:
            return larger(smaller(x, 7.0), -7.0) + 1.0
