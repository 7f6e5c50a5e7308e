"""Causal attention on the integers of `pages`.

A query and one chunk of keys give a summary: a peak score, a sum of weights, and the weighted sum
of values. Summaries fold in the order of their chunks, whichever thread made them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.atomics import atomic_add, atomic_swap
from prism.backends.cpu.kernels.bridge import (
    inlined,
    integer_type,
    load_integer,
    prefetch_run,
    read,
    staged,
    staged_integer,
)
from prism.backends.cpu.kernels.epilogue import finish_row
from prism.backends.cpu.kernels.maths import (
    FULL_SCALE,
    LANES,
    LOG2_E,
    TINY,
    exp2,
    fold,
    larger,
    round_to_integer,
    smaller,
    tanh,
)
from prism.backends.cpu.kernels.pages import (
    BLOCK_BYTES,
    WEIGHTS_SCALE,
    head_in_page,
    in_page,
    narrow,
    rotated,
)
from prism.backends.cpu.kernels.rows import map_rows
from prism.backends.cpu.kernels.staging import (
    F32,
    I16,
    I32,
    Operand,
    Value,
    Variable,
    lane_numbers,
    load,
    loop,
    prefetch,
    select,
    spans,
    splat,
    store,
    when,
)
from prism.backends.cpu.operands import ATTENTION_ROWS, CHUNK, HEADER, Attend, Block, Heads
from prism.backends.interface import PAGE

KEY_STRIDE, SCORE_STRIDE = 4 * PAGE, 4 * CHUNK
# A summary, a running total and a query each have a header of these floats before their vector.
PEAK, WEIGHT, SCALE = 0, 4, 8


@staged
def _multiply(
    code: Any,
    rows: Value,
    left: Value,
    left_stride: Value,
    right: Value,
    right_stride: Value,
    steps: Value,
    out: Value,
    out_stride: Value,
    accumulate: Value,
    ahead: Value,
) -> None:
    """Up to six rows of integer pairs, times `steps` rows of pairs that lie `right_stride` apart.

    The latter are widened from `code` to 16 bits as they are read, and their stride is as if they
    were wide already. Meanwhile the same amount is fetched from `ahead`, for the next call.
    """
    isa = simd.isa()
    widest = isa.lanes * isa.registers // 8 // (2 if isa.lanes == 4 else 1)

    def tile(count: int, column: Value, lanes: int) -> None:
        places = [out + row * out_stride + column for row in range(count)]
        totals = [Variable(splat(0, lanes, I32)) for _ in places]
        with when(accumulate):
            for total, place in zip(totals, places, strict=True):
                total.set(load(I32, place, lanes))
        for step in loop(steps):
            offset = step * in_page(code, right_stride) + in_page(code, column)
            for line in range(0, code.width // 4 * lanes, 64):
                prefetch(ahead + offset + line, level=1)
            pairs = load(code, right + offset, 2 * lanes).to(I16).bits_as(I32)
            for row, total in enumerate(totals):
                pair = load(I32, left + row * left_stride + 4 * step)
                total.set(simd.dot_shorts(total.get(), pairs, pair))
        for total, place in zip(totals, places, strict=True):
            store(place, total.get())

    whole = right_stride & -(4 * widest)
    for count in range(1, ATTENTION_ROWS + 1):
        with when(rows.equals(count)):
            for column in loop(whole, step=4 * widest):
                tile(count, column, widest)
            if widest > 16:
                for column in loop(right_stride, start=whole, step=4 * 16):
                    tile(count, column, 16)


@staged
def _start(code: Any, op: Attend, row: Value, query: Value, total: Value, spare: Value) -> None:
    width = op.heads.key_width
    source = rotated(code, op.query + 4 * row * width, width, spare)
    scale = narrow(I16, source, width, query + HEADER)
    store(query + SCALE, scale * op.scale * LOG2_E)
    store(total + PEAK, splat(-math.inf, kind=F32))
    store(total + WEIGHT, splat(0, kind=F32))
    with when(op.sinks):
        head = row % (op.heads.kv_heads * op.group)
        store(total + PEAK, load(F32, op.sinks + 4 * head) * LOG2_E)
        store(total + WEIGHT, splat(1, kind=F32))
    for offset in loop(op.heads.value_stride, step=64):
        store(total + HEADER + offset, splat(0, 16, F32))


@staged_integer
def _first_seen(op: Attend, block: Block, row: Value) -> Value:
    window = splat(op.heads.window)
    return select(window > 0, larger(block.position + row // op.group + 1 - window, 0), 0)


@staged_integer
def _end_seen(op: Attend, block: Block, row: Value) -> Value:
    return select(splat(op.causal) > 0, block.position + row // op.group + 1, block.end)


@staged
def _weigh(
    op: Attend,
    block: Block,
    head: Value,
    start: Value,
    begin: Value,
    first: Value,
    rows: Value,
    queries: Value,
    scores: Value,
    summaries: Value,
) -> None:
    """Turns each row of scores into 16-bit weights in place, with zeros for what it may not see.

    Scores before `begin` were not computed, since the window has passed them for all rows.
    Each stage ends in a slow reduction, so it runs over all rows before the next one starts.
    """
    heads = op.heads
    pages = select(splat(heads.window) > 0, block.window_pages, block.pages)
    # Scores that must be masked from below, or capped, take their query's factor at once.
    is_plain = splat(heads.window).equals(0) & splat(op.softcap).equals(0.0)

    def each_row() -> Iterator[tuple[Value, Value, Value, Value, Value]]:
        for row in loop(rows):
            passed = _first_seen(op, block, first + row) - start
            seen = smaller(_end_seen(op, block, first + row) - start, CHUNK)
            factor = load(F32, queries + row * op.query_stride + SCALE)
            summary = summaries + row * op.summary_bytes
            seen = select(passed < seen, seen, begin)
            yield scores + row * SCORE_STRIDE, passed, seen, factor, summary

    def scales(part: Operand, index: Value) -> Value:
        page = load_integer(pages + 8 * ((start + index) // PAGE))
        offset = heads.start + head * heads.head_bytes + part + 4 * (index % PAGE)
        return load(F32, page + offset, LANES)

    def masked(x: Value, mask: Value | None, otherwise: float) -> Value:
        return x if mask is None else select(mask, x, otherwise)

    def scale_scores(row: Value, seen: Value, change: Callable[[Value, Value], Value]) -> Value:
        peaks = Variable(splat(-math.inf, LANES, F32))
        for index, mask in spans(seen, LANES, begin):
            x = load(I32, row + 4 * index, LANES).to(F32) * scales(heads.key_scales, index)
            x = change(x, index)
            store(row + 4 * index, x)
            peaks.set(larger(masked(x, mask, -math.inf), peaks.get()))
        return fold(peaks.get(), larger)

    def limit(passed: Value, factor: Value, x: Value, index: Value) -> Value:
        score, cap = Variable(x * factor), splat(op.softcap) * LOG2_E
        with when(cap > 0.0):
            score.set(tanh(score.get() * (1.0 / cap)) * cap)
        return select(lane_numbers(LANES) < (passed - index).to(I32), -math.inf, score.get())

    for row, passed, seen, factor, summary in each_row():
        with when(is_plain):
            store(summary + PEAK, scale_scores(row, seen, lambda x, _: x) * factor)
        with when(is_plain ^ 1):
            store(summary + PEAK, scale_scores(row, seen, partial(limit, passed, factor)))

    for row, _, seen, factor, summary in each_row():
        factor = select(is_plain, factor, 1.0)
        weights, masses, heaviest = (Variable(splat(0, LANES, F32)) for _ in range(3))
        shift = 0.0 - load(F32, summary + PEAK)
        for index, mask in spans(seen, LANES, begin):
            weight = exp2(simd.fma(load(F32, row + 4 * index, LANES), factor, shift), rough=True)
            mass = masked(weight * scales(heads.value_scales, index), mask, 0.0)
            store(row + 4 * index, mass)
            weights.set(weights.get() + masked(weight, mask, 0.0))
            masses.set(masses.get() + mass)
            heaviest.set(larger(heaviest.get(), mass))
        store(summary + WEIGHT, fold(weights.get()))
        by_sum = fold(masses.get()) * (1 / WEIGHTS_SCALE)
        store(summary + SCALE, larger(by_sum, fold(heaviest.get(), larger) * (1 / FULL_SCALE)))

    visible = smaller(_end_seen(op, block, first + rows - 1) - start, CHUNK)
    for row, _, seen, _, summary in each_row():
        factor = 1.0 / larger(load(F32, summary + SCALE), TINY)
        for index in loop(visible, begin, LANES):
            codes = round_to_integer(load(F32, row + 4 * index, LANES), factor).to(I16)
            store(row + 2 * index, select(index < seen, codes, 0))


@staged
def _fold(heads: Heads, total: Value, summary: Value) -> None:
    old, new = load(F32, total + PEAK), load(F32, summary + PEAK)
    # A window may have left the summary empty. The floor keeps two such peaks from giving NaN.
    peak = larger(larger(new, old), -1 / TINY)
    keep, take = exp2(old - peak), exp2(new - peak)
    store(total + PEAK, peak)
    weight = load(F32, total + WEIGHT) * keep + load(F32, summary + WEIGHT) * take
    store(total + WEIGHT, weight)
    scale = take * load(F32, summary + SCALE)
    for offset in loop(HEADER + heads.value_stride, start=HEADER, step=64):
        values = load(I32, summary + offset, 16).to(F32) * scale
        store(total + offset, simd.fma(load(F32, total + offset, 16), keep, values))


@staged
def _average(code: Any, heads: Heads, total: Value) -> None:
    share, row, width = 1.0 / load(F32, total + WEIGHT), total + HEADER, heads.value_width
    map_rows(row, width, lambda x: x * share, rotated(code, row, width, row))


@inlined
def _summarise(
    code: Any,
    op: Attend,
    block: Block,
    head: int,
    start: int,
    first: int,
    rows: int,
    queries: int,
    scores: int,
    summaries: int,
) -> None:
    """For `rows` queries from `first` on, and the chunk at position `start`."""
    heads = op.heads
    visible = min(CHUNK, _end_seen(op, block, first + rows - 1) - start)
    passed = min(max(_first_seen(op, block, first) - start, 0), visible - 1) // PAGE
    pages, begin = (visible + PAGE - 1) // PAGE - passed, passed * PAGE
    # First each page's keys and then each page's values, so the next piece is always known.
    ahead = head_in_page(heads, block, head, start + begin)
    for piece in range(2 * pages):
        right, page = ahead, passed + piece % pages
        following = begin + (piece + 1) % pages * PAGE if piece + 1 < 2 * pages else CHUNK
        ahead = head_in_page(heads, block, head, min(start + following, block.end - 1))
        ahead += heads.values if pages <= piece + 1 < 2 * pages else 0

        if piece == pages:
            _weigh(op, block, head, start, begin, first, rows, queries, scores, summaries)
        if piece < pages:
            prefetch_run(right + heads.key_scales, 2 * 4 * PAGE)
            left, left_stride, right_stride = queries + HEADER, op.query_stride, KEY_STRIDE
            steps, out, out_stride = (
                (heads.key_width + 1) // 2,
                scores + 4 * PAGE * page,
                SCORE_STRIDE,
            )
        else:
            left, left_stride = scores + 2 * PAGE * page, SCORE_STRIDE
            right_stride, steps = heads.value_stride, (min(PAGE, visible - PAGE * page) + 1) // 2
            out, out_stride = summaries + HEADER, op.summary_bytes
        more = piece > pages
        _multiply(
            code, rows, left, left_stride, right, right_stride, steps, out, out_stride, more, ahead
        )


def attend(bits: int = 16) -> Kernel:
    code = integer_type(bits)

    def kernel(operands: int, item: int, scratch: int) -> None:
        """One block's queries that share one key head, for all its chunks or for one of them."""
        op = read(Attend, operands)
        heads, size, splits = op.heads, op.summary_bytes, load_integer(op.splits)
        head, part = divmod(item, load_integer(op.units))
        index, split = divmod(part, splits)
        block = read(Block, op.blocks + index * BLOCK_BYTES)
        rows, earliest = block.tokens * op.group, _first_seen(op, block, 0) // CHUNK
        chunks = (_end_seen(op, block, rows - 1) - 1) // CHUNK + 1 - earliest
        if split >= chunks:
            return

        scores = scratch
        local = scores + ATTENTION_ROWS * SCORE_STRIDE
        totals = local + ATTENTION_ROWS * size
        queries = totals + rows * size
        spare = queries + rows * op.query_stride
        for token in range(block.row, block.row + block.tokens):
            width = op.group * heads.key_width
            prefetch_run(op.query + 4 * (token * heads.kv_heads + head) * width, 4 * width)
        for row in range(rows):
            token, member = divmod(row, op.group)
            source = ((block.row + token) * heads.kv_heads + head) * op.group + member
            _start(code, op, source, queries + row * op.query_stride, totals + row * size, spare)

        alone = splits == 1 or chunks == 1
        earlier_rows = (block.row * heads.kv_heads + head * block.tokens) * op.group
        shared = op.summaries + earlier_rows * splits * size
        for chunk in range(split, chunks if alone else split + 1):
            for first in range(0, rows, ATTENTION_ROWS):
                count = min(ATTENTION_ROWS, rows - first)
                summaries = local if alone else shared + (chunk * rows + first) * size
                tile = queries + first * op.query_stride
                start = (earliest + chunk) * CHUNK
                _summarise(code, op, block, head, start, first, count, tile, scores, summaries)
                for row in range(count if alone else 0):
                    _fold(heads, totals + (first + row) * size, local + row * size)

        if not alone:
            arrivals = op.arrivals + 64 * (index * heads.kv_heads + head)
            if atomic_add(arrivals, 1) + 1 < chunks:
                return
            atomic_swap(arrivals, 0)
            for summary in range(chunks * rows):
                _fold(heads, totals + summary % rows * size, shared + summary * size)

        for row in range(rows):
            token, member = divmod(row, op.group)
            total, column = totals + row * size, (head * op.group + member) * heads.value_width
            _average(code, heads, total)
            finish_row(op.finish, total + HEADER, block.row + token, column, heads.value_width)

    return kernel
