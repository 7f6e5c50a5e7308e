"""The ops that know where a token lies in its sequence: rope, attention and the recurrences."""

import math

import numpy as np

from prism.backends.cuda.assembler import Assembler, Fields, Named, Shape
from prism.backends.cuda.sources import kernel
from prism.backends.interface import PAGE, Store
from prism.errors import ModelError, RequestError
from prism.graph import Node, ops
from prism.graph.placement import TurningAttention

_WARPS = 4
"""In a block of any kernel here whose warps work alone."""
_STRIP = 128
"""The most values of a head that one warp sums: they take half of its registers."""
_RESIDENT_BLOCKS = 2
"""Of `attend`, on a processor: they take all of its registers."""
_MOST_SPLITS, _SUMMARIES = 64, 1024
"""Of a query's keys, and of all the queries of one head."""
_MOST_STATE_KEYS = 1024


def lower_rope(code: Assembler, node: Node, op: ops.Rope) -> None:
    (x,), (result,) = node.sources, node.results
    _, heads, width = x.shape
    fields = {"rope": _rope(code, op), "x": code.at(x), "result": code.at(result)}
    launch = code.bind(kernel("rope.turn"), **fields, heads=heads, width=width)

    def action(count: int, shape: Shape) -> None:
        grid = _blocks(heads), shape.longest_piece, shape.piece_count
        launch(grid, 32 * _WARPS, pieces=shape.pieces)

    code.emit(node, action)


def head_sizes(key_width: int, value_width: int) -> dict[str, int]:
    """The constants of attention.cu."""
    strips = -(-value_width // _STRIP)
    strip = _round_up(-(-value_width // strips), 8)
    return {"KEY_WIDTH": _round_up(key_width, 32), "VALUE_WIDTH": strips * strip, "STRIP": strip}


def lower_attention(code: Assembler, node: Node, named: Named, op: TurningAttention) -> None:
    if op.bits != 16:
        raise RequestError(f"cache_bits={op.bits} works only on the CPU; with GPU layers, use 16")
    (tokens, query_heads, key_width), (_, kv_heads, value_width) = (
        named[role].shape for role in ("x", "value")
    )
    sizes = head_sizes(key_width, value_width)
    keys, values = sizes["KEY_WIDTH"], sizes["VALUE_WIDTH"]
    strips = values // sizes["STRIP"]
    if stores := code.paging.is_new(op, named["key"], named["value"]):
        code.layers[op.layer] = code.paging.reserve_layer(op, kv_heads * PAGE * 2 * (keys + values))
    heads = {
        "start": code.layers[op.layer],
        "query_heads": query_heads,
        "kv_heads": kv_heads,
        "key_width": key_width,
        "value_width": value_width,
        "window": op.window,
    }

    slots = max(tokens, min(_SUMMARIES, _MOST_SPLITS * tokens))
    queries, summaries, sums = code.scratch(
        tokens * query_heads * 2 * keys,
        slots * query_heads * 16,
        slots * query_heads * 4 * values,
    )
    remember = code.bind(
        kernel("attention.remember", **sizes),
        heads=heads,
        query_rope=_rope(code, op.query_rope),
        key_rope=_rope(code, op.key_rope),
        query=code.at(named["x"]),
        **{role: code.at(named[role]) for role in ("key", "value") if stores},
        queries=queries,
    )
    attend = code.bind(
        kernel("attention.attend", **sizes),
        heads=heads,
        queries=queries,
        summaries=summaries,
        sums=sums,
        causal=op.causal,
        scale=op.scale,
        softcap=op.softcap,
    )
    merge = code.bind(
        kernel("attention.merge", **sizes),
        finish=code.finish(node),
        summaries=summaries,
        sums=sums,
        sinks=code.at(named.get("sinks")),
        query_heads=query_heads,
        value_width=value_width,
    )

    def action(count: int, shape: Shape) -> None:
        # The length of the sequences plays no part here, so that one graph serves as they grow.
        pieces, threads = shape.piece_count, 32 * _WARPS
        bands = -(-shape.longest_piece * (query_heads // kv_heads) // 16)
        # Keys are split to fill the device, but no further: a block too many would run alone.
        blocks = code.device.processors * _RESIDENT_BLOCKS // (kv_heads * strips)
        splits = max(min(blocks * _WARPS // (bands * pieces), _MOST_SPLITS, slots // count), 1)
        grid = _blocks(query_heads + 2 * kv_heads * stores), shape.longest_piece, pieces
        remember(grid, threads, pieces=shape.pieces)
        grid = _blocks(bands * pieces * splits), kv_heads, strips
        attend(grid, threads, pieces, bands, splits, pieces=shape.pieces)
        merge((count, -(-query_heads * value_width // threads)), threads, splits)

    code.emit(node, action)


def lower_convolution(code: Assembler, node: Node, named: Named) -> None:
    taps, channels = named["taps"].shape
    launch = code.bind(
        kernel("recurrence.convolve", KEY_WIDTH=32),
        finish=code.finish(node),
        x=code.at(named["x"]),
        weights=code.at(named["taps"]),
        state=code.paging.reserve(Store.RECURRENT, 4 * (taps - 1) * channels),
        taps=taps,
    )

    def action(count: int, shape: Shape) -> None:
        grid = -(-channels // 32), shape.piece_count
        launch(grid, 32 * shape.longest_piece, pieces=shape.pieces)

    code.emit(node, action)


def lower_recurrence(code: Assembler, node: Node, named: Named, op: ops.Recur) -> None:
    (_, key_heads, key_width), (_, heads, value_width) = named["key"].shape, named["value"].shape
    if key_width > _MOST_STATE_KEYS:
        raise ModelError(f"a GPU runs states of up to {_MOST_STATE_KEYS} keys, not {key_width}")
    keys, columns = _round_up(key_width, 32), heads * value_width
    launch = code.bind(
        kernel("recurrence.recur", KEY_WIDTH=keys),
        finish=code.finish(node),
        query=code.at(named["x"]),
        **{role: code.at(named[role]) for role in ("key", "value", "decay", "rate")},
        state=code.paging.reserve(Store.RECURRENT, 4 * columns * keys),
        heads=heads,
        key_heads=key_heads,
        key_width=key_width,
        delta=op.delta,
        tiled=op.tiled,
    )

    def action(count: int, shape: Shape) -> None:
        launch((_blocks(columns), shape.piece_count), 32 * _WARPS, pieces=shape.pieces)

    code.emit(node, action)


def _rope(code: Assembler, op: ops.Rope | None) -> Fields:
    if op is None:
        return {}
    growth, period = op.temperature
    return {
        "turns": code.constant(op, np.array(op.frequencies, np.float64) / math.tau),
        "pairs": len(op.frequencies),
        "interleaved": op.interleaved,
        "period": min(period, 2**31 - 1),
        "magnitude": op.magnitude,
        "growth": growth,
    }


def _blocks(warps: int) -> int:
    return -(-warps // _WARPS)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
