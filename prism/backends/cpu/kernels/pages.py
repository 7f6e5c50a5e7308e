"""Writes keys and values into pages, as integers of 16 or 8 bits with a scale for each.

At 16 bits, queries and keys are scaled to a Euclidean length of 2**15. A value is scaled to a
largest element of 2**13, and a chunk's weights to a sum of at most 2**18. No dot product can then
overflow 32 bits, the error is about float16's, and the multiplier does twice the work that it does
on floats.

At 8 bits, a few large channels would leave the others only a few levels. So a Hadamard rotation
spreads them first. Queries are rotated alike, which keeps the scores, and results are rotated back.
Queries and weights keep their 16 bits.
"""

from typing import Any

from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.bridge import (
    inlined,
    integer_type,
    load_integer,
    read,
    record_bytes,
    staged,
)
from prism.backends.cpu.kernels.maths import (
    FULL_SCALE,
    LANES,
    TINY,
    larger,
    larger_magnitude,
    round_to_integer,
)
from prism.backends.cpu.kernels.rows import hadamard, reduce_row
from prism.backends.cpu.kernels.staging import (
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    lanewise,
    load,
    loop,
    select,
    spans,
    splat,
    store,
)
from prism.backends.cpu.operands import Block, Heads, Store
from prism.backends.interface import PAGE

BLOCK_BYTES = record_bytes(Block)
# A little under the power of two, to leave room for rounding.
WEIGHTS_SCALE = 261_000.0
# Of a key and of a value, as `narrow` takes it.
_LARGEST = {I16: (0, 8191), I8: (127, 127)}


def rotated(code: Any, row: Operand, width: Operand, out: Operand) -> Operand:
    """The address of the row in the basis that pages of `code` use. Rotating twice restores it."""
    if code == I16:
        return row
    power_of_two = splat(width) & (0 - width)  # The largest that divides the width.
    hadamard(row, width, power_of_two, 0, out)
    return out


def narrow(code: Any, row: Operand, width: Operand, out: Operand, largest: int = 0) -> Value:
    """Writes a row as integers, padded with zeros to whole vectors. Returns its scale.

    Its largest element becomes `largest`. Without that, its length becomes `FULL_SCALE`.
    """
    if largest:
        scale = reduce_row(row, width, larger_magnitude, 0, larger_magnitude) * (1 / largest)
    else:
        squares = reduce_row(row, width, lambda total, x: simd.fma(x, x, total))
        scale = lanewise("sqrt", squares) * (1 / FULL_SCALE)
    factor = 1.0 / larger(scale, TINY)
    for index, mask in spans(width, LANES):
        codes = round_to_integer(load(F32, row + 4 * index, LANES, mask), factor)
        store(out + code.width // 8 * index, codes.to(code))
    return scale


@staged
def _store_token(
    code: Any, op: Store, row: Value, head: Value, slot: Value, scratch: Value
) -> None:
    """Keys lie as [pair of dimensions, position], and values as [pair of positions, dimension]."""
    heads, bits = op.heads, code.width
    pair, pair_bytes = {I16: I32, I8: I16}[code], bits // 4
    largest_key, largest_value = _LARGEST[code]

    def encode(rows: int, width: int, scales: int, largest: int) -> None:
        source = rotated(code, rows + 4 * row * width, width, scratch)
        store(head + scales + 4 * slot, narrow(code, source, width, scratch, largest))

    encode(op.key, heads.key_width, heads.key_scales, largest_key)
    for index in loop(splat(heads.key_width + 1) // 2):
        store(head + pair_bytes * (index * PAGE + slot), load(pair, scratch + pair_bytes * index))

    encode(op.value, heads.value_width, heads.value_scales, largest_value)
    pairs = head + heads.values + in_page(code, slot // 2 * heads.value_stride)
    for index in loop(heads.value_width, step=16):
        new = load(code, scratch + bits // 8 * index, 16).to(pair, signed=False)
        earlier = load(pair, pairs + pair_bytes * index, 16) & (1 << bits) - 1
        store(pairs + pair_bytes * index, select((slot & 1).equals(1), earlier | new << bits, new))


def in_page(code: Any, offset: Value) -> Value:
    """From an offset among 16-bit codes to that among those of a page."""
    return offset if code == I16 else offset >> 1


@inlined
def head_in_page(heads: Heads, block: Block, head: int, position: int) -> int:
    pages = block.window_pages if heads.window else block.pages
    page: int = load_integer(pages + 8 * (position // PAGE))
    return page + heads.start + head * heads.head_bytes


def remember(bits: int = 16) -> Kernel:
    code = integer_type(bits)

    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Store, operands)
        head, index = divmod(item, load_integer(op.units))
        block = read(Block, op.blocks + index * BLOCK_BYTES)
        destination = head_in_page(op.heads, block, head, block.position)
        for token in range(block.tokens):
            row = (block.row + token) * op.heads.kv_heads + head
            _store_token(code, op, row, destination, (block.position + token) % PAGE, scratch)

    return kernel
