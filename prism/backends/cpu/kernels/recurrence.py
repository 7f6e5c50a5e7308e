"""Ops that carry a state along a sequence. Each item takes some columns through a whole span.

They go token by token, so the bits do not depend on where a step ends.
"""

from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.bridge import load_integer, prefetch_run, read, record_bytes
from prism.backends.cpu.kernels.epilogue import finish_row
from prism.backends.cpu.kernels.maths import LANES, LOG2_E, exp2, smaller
from prism.backends.cpu.kernels.rows import copy_row
from prism.backends.cpu.kernels.staging import (
    F32,
    Operand,
    Value,
    Variable,
    load,
    loop,
    prefetch,
    select,
    spans,
    splat,
    store,
    when,
)
from prism.backends.cpu.operands import CONVOLVE_STRIP, RECUR_STRIP, Block, Convolve, Recur

_STRIP_BYTES = 4 * RECUR_STRIP
_TOKENS_AHEAD = 3


def _span_and_part(op: Convolve | Recur, item: Value) -> tuple[Block, Value]:
    count = load_integer(op.units)
    return read(Block, op.spans + item % count * record_bytes(Block)), item // count


def _zero(address: Operand, count: Operand) -> None:
    for index, mask in spans(count, LANES):
        store(address + 4 * index, splat(0, LANES, F32), mask)


def convolve() -> Kernel:
    def kernel(operands: Value, item: Value, out: Value) -> None:
        op = read(Convolve, operands)
        span, strip = _span_and_part(op, item)
        column, stride, kept = strip * CONVOLVE_STRIP, 4 * op.channels, op.taps - 1
        count = smaller(op.channels - column, CONVOLVE_STRIP)
        state, x = span.recurrent + op.state + 4 * column, op.x + span.row * stride + 4 * column

        def row(token: Value) -> Value:
            return select(token < 0, state + (token + kept) * stride, x + token * stride)

        with when(splat(span.position).equals(0)):
            for slot in loop(kept):
                _zero(state + slot * stride, count)
        for token in loop(span.tokens):
            prefetch_run(x + (token + _TOKENS_AHEAD) * stride, 4 * count)
            for index, mask in spans(count, LANES):
                total = Variable(splat(0, LANES, F32))
                for tap in loop(op.taps):
                    weights = op.weights + tap * stride + 4 * (column + index)
                    values = load(F32, row(token - kept + tap) + 4 * index, LANES, mask)
                    total.set(simd.fma(values, load(F32, weights, LANES, mask), total.get()))
                store(out + 4 * index, total.get())
            finish_row(op.finish, out, span.row + token, column, count)
        for slot in loop(kept):
            copy_row(state + slot * stride, count, row(span.tokens - kept + slot))

    return kernel


def recur() -> Kernel:
    def kernel(operands: Value, item: Value, scratch: Value) -> None:
        """Lanes are value dimensions, so nothing is summed across them."""
        op = read(Recur, operands)
        span, strip = _span_and_part(op, item)
        strips = splat(op.value_width + RECUR_STRIP - 1) // RECUR_STRIP
        head, column = strip // strips, strip % strips * RECUR_STRIP
        count = smaller(op.value_width - column, RECUR_STRIP)
        grouped = head // (splat(op.heads) // op.key_heads)
        key_head = select(splat(op.tiled) > 0, head % op.key_heads, grouped)
        state = span.recurrent + op.state + strip * op.key_width * _STRIP_BYTES
        values, recalled, out = (scratch + index * _STRIP_BYTES for index in range(3))
        lanes = min(RECUR_STRIP, 4 * simd.isa().lanes)

        def of_key_head(base: Operand, token: Operand) -> Value:
            return base + 4 * ((span.row + token) * op.key_heads + key_head) * op.key_width

        def of_head(token: Value) -> Value:
            return (span.row + token) * op.heads + head

        with when(splat(span.position).equals(0)):
            _zero(state, op.key_width * RECUR_STRIP)
        _zero(scratch, 2 * RECUR_STRIP)
        # `recalled` is key @ S. Later tokens get theirs while the token before them updates S.
        with when(op.delta):
            for offset in loop(_STRIP_BYTES, step=4 * lanes):
                total = Variable(splat(0, lanes, F32))
                for index in loop(op.key_width):
                    place = state + index * _STRIP_BYTES + offset
                    for line in range(0, 4 * lanes, 64):
                        prefetch(place + line + 8192)
                    key = load(F32, of_key_head(op.key, 0) + 4 * index)
                    total.set(simd.fma(load(F32, place, lanes), key, total.get()))
                store(recalled + offset, total.get())

        for token in loop(span.tokens):
            later = token + _TOKENS_AHEAD
            prefetch_run(op.value + 4 * (of_head(later) * op.value_width + column), _STRIP_BYTES)
            for base in (op.query, op.key):
                prefetch_run(of_key_head(base, later), 4 * op.key_width)
            copy_row(values, count, op.value + 4 * (of_head(token) * op.value_width + column))
            keep = exp2(smaller(load(F32, op.decay + 4 * of_head(token)) * LOG2_E, 127.0))
            rate = load(F32, op.rate + 4 * of_head(token))
            next_key = of_key_head(op.key, smaller(token + 1, span.tokens - 1))
            vectors = of_key_head(op.key, token), of_key_head(op.query, token), next_key

            for offset in loop(_STRIP_BYTES, step=4 * lanes):
                value, known = (load(F32, x + offset, lanes) for x in (values, recalled))
                change = (value - known * keep) * rate
                for delta in (0, 1):
                    with when(splat(op.delta).equals(delta)):
                        sums = _advance(op, state + offset, keep, change, *vectors[: 2 + delta])
                        for place, total in zip((out, recalled), sums, strict=False):
                            store(place + offset, total.get())
            finish_row(op.finish, out, of_head(token), column, count)

    return kernel


def _advance(
    op: Recur, state: Value, keep: Value, change: Value, key: Value, *readers: Value
) -> list[Variable]:
    """S = keep * S + outer(key, change). Gives each reader @ the new S."""
    totals = [Variable(splat(0, change.lanes, F32)) for _ in readers]
    for index in loop(op.key_width):
        place = state + index * _STRIP_BYTES
        row = simd.fma(change, load(F32, key + 4 * index), load(F32, place, change.lanes) * keep)
        store(place, row)
        for total, reader in zip(totals, readers, strict=True):
            total.set(simd.fma(row, load(F32, reader + 4 * index), total.get()))
    return totals
