"""Around the matmuls of experts: choosing them, grouping tokens by them, and mixing the results."""

from prism.backends.cpu.kernels import Kernel
from prism.backends.cpu.kernels.bridge import (
    load_index,
    load_integer,
    read,
    store_index,
    store_integer,
)
from prism.backends.cpu.kernels.epilogue import finish_row
from prism.backends.cpu.kernels.maths import LANES, fold, larger, smaller
from prism.backends.cpu.kernels.matmul import GROUP_BYTES
from prism.backends.cpu.kernels.simd import fma
from prism.backends.cpu.kernels.staging import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    lane_numbers,
    load,
    loop,
    select,
    spans,
    splat,
    store,
    when,
)
from prism.backends.cpu.operands import Mix, Route, Weigh

_TAKEN = -(1 << 31)


def choose() -> Kernel:
    def kernel(operands: Value, token: Value, ranks: Value) -> None:
        """Scores become integers in the same order. So even NaN gives valid, distinct experts."""
        op = read(Route, operands)
        for index, mask in spans(op.experts, LANES):
            bits = (
                load(F32, op.scores + 4 * (token * op.experts + index), LANES, mask) + 0.0
            ).bits_as(I32)
            rank = larger(bits ^ bits.signed_shift(31) >> 1, _TAKEN + 1)
            store(ranks + 4 * index, rank if mask is None else select(mask, rank, _TAKEN))
        for slot in loop(op.slots):
            highest, first = (Variable(splat(x, LANES, I32)) for x in (_TAKEN, (1 << 31) - 1))
            for index in loop(op.experts, step=LANES):
                highest.set(larger(highest.get(), load(I32, ranks + 4 * index, LANES)))
            best = fold(highest.get(), larger)
            for index in loop(op.experts, step=LANES):
                found = load(I32, ranks + 4 * index, LANES).equals(best)
                numbers = lane_numbers(LANES) + index.to(I32)
                first.set(select(found, smaller(first.get(), numbers), first.get()))
            expert = fold(first.get(), smaller)
            store(op.choices + 4 * (token * op.slots + slot), expert)
            store(ranks + 4 * expert.to(I64), splat(_TAKEN, kind=I32))

    return kernel


def group() -> Kernel:
    def kernel(operands: int, item: int, places: int) -> None:
        """A counting sort of all the step's slots by expert."""
        op = read(Route, operands)
        slots = load_integer(op.units) * op.slots
        for expert in range(op.experts):
            store_index(places, expert, 0)
        for slot in range(slots):
            expert = load_index(op.choices, slot)
            store_index(places, expert, load_index(places, expert) + 1)

        used = first = 0
        for expert in range(op.experts):
            tokens = load_index(places, expert)
            store_index(places, expert, first)
            if tokens:
                record = op.groups + used * GROUP_BYTES
                store_integer(record, expert)
                store_integer(record + 8, first)
                store_integer(record + 16, tokens)
                used, first = used + 1, first + tokens
        store_integer(op.used, used)

        for slot in range(slots):
            expert = load_index(op.choices, slot)
            place = load_index(places, expert)
            store_index(places, expert, place + 1)
            store_index(op.slot_rows, place, slot)
            store_index(op.token_rows, place, slot // op.slots)

    return kernel


def weigh() -> Kernel:
    def kernel(operands: Value, token: Value, scratch: Value) -> None:
        op = read(Weigh, operands)
        first, total = token * op.slots, Variable(splat(op.eps))

        def score(slot: Value) -> Value:
            return load(F32, op.scores + 4 * (token * op.experts + load_index(op.choices, slot)))

        for slot in loop(first + op.slots, first):
            total.set(total.get() + score(slot))
        factor = Variable(splat(op.scale))
        with when(op.normalised):
            factor.set(op.scale / total.get())
        for slot in loop(first + op.slots, first):
            store(op.result + 4 * slot, score(slot) * factor.get())

    return kernel


def mix() -> Kernel:
    def kernel(operands: Value, token: Value, out: Value) -> None:
        op = read(Mix, operands)
        for index, mask in spans(op.width, LANES):
            total = Variable(splat(0, LANES, F32))
            for row in loop((token + 1) * op.slots, token * op.slots):
                x = load(F32, op.x + 4 * (row * op.width + index), LANES, mask)
                total.set(fma(x, load(F32, op.shares + 4 * row), total.get()))
            store(out + 4 * index, total.get(), mask)
        finish_row(op.finish, out, token, 0, op.width)

    return kernel
