"""The records that Python writes and kernels read. Each field takes eight bytes.

An address of 0 means that the operand is absent. A field named `units` is the address of a
number that changes from step to step.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

PANEL = 32
"""Rows of weights that are packed, and multiplied, side by side."""
SPARE_ROWS = 6
"""A tile may write this many rows of products beyond the last token."""

# Where the parts of one group of `fusion.INT8` lie, after its 32 signed bytes. Sums are negated,
# since they serve to subtract the weights' zero point or minimum.
INT8_SCALE, INT8_SUM, INT8_HALF_SUMS = 32, 36, 40
INT16_SCALE = 64

BLOCK = 32
"""Attention takes a sequence's tokens in blocks that never cross a multiple of this position."""
CHUNK = 256
"""Keys that share one softmax. Chunks start at multiples of this position."""
ATTENTION_ROWS = 6
"""Queries in a tile."""
HEADER = 64
"""Bytes before the vector of an attention query, summary or running total."""
CONVOLVE_STRIP, RECUR_STRIP = 256, 64
"""Channels, and values of a head, that one item takes through a span."""


class Instruction(NamedTuple):
    """`kernel(operands, item, scratch)` for each of ceil(units / per_item) * parts items."""

    kernel: int
    operands: int
    units: int
    per_item: int
    parts: int
    barrier: int = 0
    """Whether all earlier instructions must finish first."""


class Worker(NamedTuple):
    number: int
    threads: int
    shared: int
    """The cells named in `Shared`."""
    scratch: int
    cursors: int
    """For each thread and instruction, how much of that thread's share has been claimed."""
    cursor_stride: int
    clock: int
    """Where this thread notes the time at each instruction, and at the end."""
    lock: int
    sleeping: int
    acquire: int
    release: int


class Shared(NamedTuple):
    """Offsets of the pool's counters. Those that are written at different times lie apart."""

    epoch: int = 0
    table: int = 8
    length: int = 16
    stopping: int = 24
    active: int = 128
    done: int = 256
    size: int = 384


SHARED = Shared()


class Epilogue(NamedTuple):
    """The tail of `fusion.Fused`, for a result whose rows have `width` values."""

    width: int
    scale: int
    scale_lanes: int
    bias: int
    bias_lanes: int
    activation: int
    gate: int
    residual: int
    result: int
    int16: int
    int8: int
    int8_run: int
    """Values that share a scale. A rectangle must start and end at a multiple of this."""


class Finish(NamedTuple):
    """The epilogue's kernel and its operands."""

    kernel: int
    epilogue: int


class Matrix(NamedTuple):
    """A weight, and the kernels for its type."""

    rows: int
    """Of each expert, if there are several."""
    width: int
    panels: int
    """The packed copy. Without one, each panel is packed from `raw` when it is needed."""
    panel_bytes: int
    raw: int
    row_bytes: int
    expert_bytes: int
    pack: int
    multiply: int = 0
    widen: int = 0
    """Turns a panel into plain bytes and float32 scales. That pays when many tokens use it.
    0 if it has nothing to decode."""
    multiply_wide: int = 0
    widen_from: int = 0


class Pack(NamedTuple):
    matrix: Matrix
    first_panel: int
    """Counted over all experts."""


class MatMul(NamedTuple):
    units: int
    per_item: int
    x: int
    x_stride: int
    weight: Matrix
    partner: Matrix
    """Has no rows when absent."""
    wide_bytes: int
    finish: Finish
    groups: int = 0
    """With experts, a `Group` for each one in use. Its tokens are a run of the next two lists."""
    x_rows: int = 0
    result_rows: int = 0


class Group(NamedTuple):
    expert: int
    first: int
    tokens: int


class Route(NamedTuple):
    units: int
    experts: int
    slots: int
    scores: int
    choices: int
    used: int
    """Where the number of groups goes."""
    groups: int
    token_rows: int
    slot_rows: int
    """The tokens, and the rows [token, slot], in the order of their experts."""


class Weigh(NamedTuple):
    experts: int
    slots: int
    scores: int
    choices: int
    normalised: int
    eps: float
    scale: float
    result: int


class Mix(NamedTuple):
    slots: int
    width: int
    x: int
    shares: int
    finish: Finish


class Lookup(NamedTuple):
    ids: int
    table: Matrix
    wide_bytes: int
    read_row: int
    result: int


class Select(NamedTuple):
    rows: int
    x: int
    width: int
    result: int


class Row(NamedTuple):
    units: int
    per_item: int
    rows_per_token: int
    width: int
    x: int
    x_stride: int
    starts: int
    """Where each of a token's rows starts, if they do not just follow each other."""
    addend: int
    sum: int
    norm: int
    eps: float
    hadamard_run: int
    signs: int
    finish: Finish


class Rope(NamedTuple):
    units: int
    per_item: int
    heads: int
    width: int
    pairs: int
    interleaved: int
    positions: int
    turns: int
    """For each position, the cosines and then the sines of the turned dimensions."""
    x: int
    result: int


class Block(NamedTuple):
    """Neighbouring tokens of one sequence."""

    row: int
    tokens: int
    position: int
    end: int
    """Of the span that they are part of."""
    pages: int
    window_pages: int
    recurrent: int


class Heads(NamedTuple):
    """One layer's attention state. Offsets count from the start of a head's part of a page."""

    kv_heads: int
    window: int
    bits: int
    key_width: int
    value_width: int
    value_stride: int
    """Bytes of one value as 32-bit numbers, or of a pair of positions' values at 16 bits."""
    start: int
    head_bytes: int
    key_scales: int
    value_scales: int
    values: int


class Store(NamedTuple):
    units: int
    blocks: int
    heads: Heads
    key: int
    value: int


class Attend(NamedTuple):
    units: int
    splits: int
    """Address of 1, or of the most chunks in any block when each chunk is an item of its own."""
    blocks: int
    heads: Heads
    group: int
    scale: float
    softcap: float
    causal: int
    sinks: int
    query: int
    query_stride: int
    summary_bytes: int
    summaries: int
    """Where split items leave their chunk's summary, for the last of them to fold."""
    arrivals: int
    finish: Finish


class Convolve(NamedTuple):
    units: int
    spans: int
    state: int
    """An offset in the recurrent page, of the last `taps - 1` rows."""
    channels: int
    taps: int
    weights: int
    x: int
    finish: Finish


class Recur(NamedTuple):
    units: int
    spans: int
    state: int
    """An offset in the recurrent page, of [head, strip, key, values of the strip]."""
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    delta: int
    tiled: int
    query: int
    key: int
    value: int
    decay: int
    rate: int
    finish: Finish


class Probe(NamedTuple):
    memory: int
    length: int


PROBE_CHAINS = 12


def to_bytes(record: tuple[Any, ...]) -> bytes:
    fields = list(_flatten(record))
    return struct.pack("".join("d" if isinstance(x, float) else "q" for x in fields), *fields)


def _flatten(record: tuple[Any, ...]) -> Iterator[int | float]:
    for field in record:
        if isinstance(field, tuple):
            yield from _flatten(field)
        else:
            yield field
