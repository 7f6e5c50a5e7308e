"""Writes keys and values into pages, as 16-bit integers.

Queries and keys are scaled to a Euclidean length of 2**15. A value is scaled to a largest element
of 2**13, and a chunk's weights to a sum of at most 2**18. No dot product can then overflow 32 bits,
the error is about float16's, and the multiplier does twice the work that it does on floats.
"""

from collections.abc import Callable

from prism.backends.cpu.kernels import simd
from prism.backends.cpu.kernels.bridge import inlined, load_integer, read, record_bytes, staged
from prism.backends.cpu.kernels.maths import (
    LANES,
    TINY,
    larger,
    larger_magnitude,
    round_to_integer,
)
from prism.backends.cpu.kernels.rows import reduce_row
from prism.backends.cpu.kernels.staging import (
    F32,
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

Kernel = Callable[[int, int, int], None]
BLOCK_BYTES = record_bytes(Block)
# A little under the powers of two, to leave room for rounding.
FULL_SCALE, VALUE_SCALE, WEIGHTS_SCALE = 32767.0, 8191.0, 261_000.0
KEY_STRIDE = 4 * PAGE


def narrow(row: Operand, width: Operand, out: Operand, is_value: bool = False) -> Value:
    """Writes a row as 16-bit integers, padded with zeros to whole vectors. Returns its scale."""
    if is_value:
        scale = reduce_row(row, width, larger_magnitude, 0, larger_magnitude) * (1 / VALUE_SCALE)
    else:
        squares = reduce_row(row, width, lambda total, x: simd.fma(x, x, total))
        scale = lanewise("sqrt", squares) * (1 / FULL_SCALE)
    factor = 1.0 / larger(scale, TINY)
    for index, mask in spans(width, LANES):
        codes = round_to_integer(load(F32, row + 4 * index, LANES, mask), factor)
        store(out + 2 * index, codes.to(I16))
    return scale


@staged
def _store_token(op: Store, row: Value, head: Value, slot: Value, scratch: Value) -> None:
    """Keys lie as [pair of dimensions, position], and values as [pair of positions, dimension]."""
    heads = op.heads
    scale = narrow(op.key + 4 * row * heads.key_width, heads.key_width, scratch)
    store(head + heads.key_scales + 4 * slot, scale)
    for pair in loop(splat(heads.key_width + 1) // 2):
        store(head + pair * KEY_STRIDE + 4 * slot, load(I32, scratch + 4 * pair))

    scale = narrow(
        op.value + 4 * row * heads.value_width, heads.value_width, scratch, is_value=True
    )
    store(head + heads.value_scales + 4 * slot, scale)
    pairs = head + heads.values + slot // 2 * heads.value_stride
    for index in loop(heads.value_width, step=16):
        new = load(I16, scratch + 2 * index, 16).to(I32, signed=False)
        earlier = load(I32, pairs + 4 * index, 16) & 0xFFFF
        store(pairs + 4 * index, select((slot & 1).equals(1), earlier | new << 16, new))


@inlined
def head_in_page(heads: Heads, block: Block, head: int, position: int) -> int:
    pages = block.window_pages if heads.window else block.pages
    page: int = load_integer(pages + 8 * (position // PAGE))
    return page + heads.start + head * heads.head_bytes


def remember() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Store, operands)
        head, index = divmod(item, load_integer(op.units))
        block = read(Block, op.blocks + index * BLOCK_BYTES)
        destination = head_in_page(op.heads, block, head, block.position)
        for token in range(block.tokens):
            row = (block.row + token) * op.heads.kv_heads + head
            _store_token(op, row, destination, (block.position + token) % PAGE, scratch)

    return kernel
