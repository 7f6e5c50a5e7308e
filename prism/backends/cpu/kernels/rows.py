"""Instructions that treat each row alone: the row op, rope, and picking rows."""

import math
from collections.abc import Callable

from prism.backends.cpu.kernels import Kernel
from prism.backends.cpu.kernels.bridge import load_index, load_integer, read, staged
from prism.backends.cpu.kernels.epilogue import finish_row
from prism.backends.cpu.kernels.maths import LANES, LOG2_E, exp2, fold, larger
from prism.backends.cpu.kernels.simd import fma
from prism.backends.cpu.kernels.staging import (
    F32,
    Operand,
    Value,
    Variable,
    lanewise,
    load,
    loop,
    select,
    spans,
    splat,
    store,
    vector,
    when,
)
from prism.backends.cpu.operands import Rope, Row, Select
from prism.graph.ops import Norm


def reduce_row(
    row: Operand,
    width: Operand,
    step: Callable[[Value, Value], Value],
    start: float = 0.0,
    combine: Callable[[Value, Value], Value] = Value.__add__,
) -> Value:
    """Each lane runs `total = step(total, x)` along the row. Then the lanes are combined."""
    total = Variable(splat(start, LANES, F32))
    for index, mask in spans(width, LANES):
        stepped = step(total.get(), load(F32, row + 4 * index, LANES, mask))
        total.set(stepped if mask is None else select(mask, stepped, total.get()))
    return fold(total.get(), combine)


def map_rows(out: Operand, width: Operand, function: Callable[..., Value], *rows: Operand) -> None:
    for index, mask in spans(width, LANES):
        operands = (load(F32, row + 4 * index, LANES, mask) for row in rows)
        store(out + 4 * index, function(*operands), mask)


@staged
def _add(out: Value, width: Value, a: Value, b: Value) -> None:
    map_rows(out, width, Value.__add__, a, b)


@staged
def copy_row(out: Value, width: Value, row: Value) -> None:
    map_rows(out, width, lambda x: x, row)


@staged
def _normalise(op: Row, row: Value, out: Value) -> None:
    kind, count = splat(op.norm), splat(op.width).to(F32)
    with when(kind.equals(Norm.SOFTMAX.value)):
        peak = reduce_row(row, op.width, larger, -math.inf, larger)
        map_rows(out, op.width, lambda x: exp2((x - peak) * LOG2_E), row)
        share = 1.0 / reduce_row(out, op.width, Value.__add__)
        map_rows(out, op.width, lambda x: x * share, out)
    with when(kind.equals(Norm.RMS.value) | kind.equals(Norm.LAYER.value)):
        centre = Variable(splat(0, kind=F32))
        with when(kind.equals(Norm.LAYER.value)):
            centre.set(reduce_row(row, op.width, Value.__add__) / count)
        mean = centre.get()
        squares = reduce_row(row, op.width, lambda total, x: fma(x - mean, x - mean, total))
        factor = 1.0 / lanewise("sqrt", squares / count + op.eps)
        map_rows(out, op.width, lambda x: (x - mean) * factor, row)


@staged
def hadamard(row: Operand, width: Operand, run: Operand, signs: Operand, out: Operand) -> None:
    """Butterflies: between lanes for the short strides, and between vectors for the long ones."""
    run = splat(run)
    factor = 1.0 / lanewise("sqrt", run.to(F32))
    for index, mask in spans(width, LANES):
        x = Variable(load(F32, row + 4 * index, LANES, mask) * factor)
        with when(signs):
            x.set(x.get() * load(F32, signs + 4 * index, LANES, mask))
        for stride in (1, 2, 4, 8, 16):
            with when(run > stride):
                sides = [-1.0 if lane & stride else 1.0 for lane in range(LANES)]
                other = x.get().shuffle([lane ^ stride for lane in range(LANES)])
                x.set(fma(x.get(), Value(vector(F32, LANES)(sides)), other))
        store(out + 4 * index, x.get(), mask)

    for level in loop(lanewise("ctpop", run - 1), start=LANES.bit_length() - 1):
        distance = splat(1) << level
        for start in loop(width, step=2 * distance):
            for index in loop(start + distance, start, step=LANES):
                low, high = out + 4 * index, out + 4 * (index + distance)
                a, b = load(F32, low, LANES), load(F32, high, LANES)
                store(low, a + b)
                store(high, a - b)


def row_op() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Row, operands)
        first = item * op.per_item
        last = min(first + op.per_item, load_integer(op.units))
        for row in range(first * op.rows_per_token, last * op.rows_per_token):
            offset = 4 * row * op.width
            values = op.x + offset
            if op.starts:
                token, index = divmod(row, op.rows_per_token)
                values = op.x + token * op.x_stride + 4 * load_integer(op.starts + 8 * index)
            if op.addend:
                total = op.sum + offset if op.sum else scratch
                _add(total, op.width, values, op.addend + offset)
                values = total
            if op.norm:
                _normalise(op, values, scratch)
                values = scratch
            if op.hadamard_run:
                hadamard(values, op.width, op.hadamard_run, op.signs, scratch)
                values = scratch
            finish_row(op.finish, values, row, 0, op.width)

    return kernel


@staged
def _turn(op: Rope, turns: Value, x: Value, out: Value) -> None:
    """A pair's first sine is stored negated, so both members take the same formula."""
    width = 2 * splat(op.pairs)

    def turned(index: Value, mask: Value | None, own: Value, other: Value) -> Value:
        cos, sin = (load(F32, turns + 4 * (index + part), LANES, mask) for part in (0, width))
        return fma(own, cos, other * sin)

    with when(op.interleaved):
        for index, mask in spans(width, LANES):
            own = load(F32, x + 4 * index, LANES, mask)
            other = own.shuffle([lane ^ 1 for lane in range(LANES)])
            store(out + 4 * index, turned(index, mask, own, other), mask)
    with when(splat(op.interleaved).equals(0)):
        for index, mask in spans(op.pairs, LANES):
            far = index + op.pairs
            first, second = (load(F32, x + 4 * place, LANES, mask) for place in (index, far))
            store(out + 4 * index, turned(index, mask, first, second), mask)
            store(out + 4 * far, turned(far, mask, second, first), mask)
    copy_row(out + 4 * width, op.width - width, x + 4 * width)


def rope() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Rope, operands)
        first = item * op.per_item
        for token in range(first, min(first + op.per_item, load_integer(op.units))):
            turns = op.turns + load_index(op.positions, token) * 16 * op.pairs
            for head in range(token * op.heads, (token + 1) * op.heads):
                offset = 4 * head * op.width
                _turn(op, turns, op.x + offset, op.result + offset)

    return kernel


def pick() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Select, operands)
        source = op.x + 4 * load_index(op.rows, item) * op.width
        copy_row(op.result + 4 * item * op.width, op.width, source)

    return kernel
