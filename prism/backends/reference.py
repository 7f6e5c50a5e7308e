"""Every op in a few lines of NumPy, unfused, on dequantised weights: the right answer, slowly."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from prism.backends.interface import PAGE, Room, Span, Store
from prism.formats import Format
from prism.formats.fields import Floats
from prism.graph import Graph, Node, Tensor, ops
from prism.graph.tensor import I32, View

Array = Any


class ReferencePage:
    """Maps a layer and a place in the page to a key and a value, or a node to its state."""

    def __init__(self) -> None:
        self.entries: dict[Any, Array] = {}

    def copy(self) -> "ReferencePage":
        page = ReferencePage()
        page.entries.update(self.entries)
        return page


Spans = Sequence[Span[ReferencePage]]


class ReferenceProgram:
    rooms: Sequence[Room] = ()

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights = {x: _dequantise(x) for x in graph.leaves if x.data is not None}

    def new_page(self, store: Store = Store.FULL) -> ReferencePage:
        return ReferencePage()

    def run(self, spans: Spans, inputs: Mapping[Tensor, Array], best: int = 0) -> list[Floats]:
        values = {**self.weights, **inputs}
        for node in self.graph.nodes:
            (result,) = node.results
            value = _evaluate(node, [values[x] for x in node.sources], spans)
            dtype = np.int32 if result.type == I32 else np.float32
            values[result] = value.astype(dtype).reshape(-1, *result.shape[1:])
        return [values[x] for x in self.graph.outputs]

    def interrupt(self) -> None:
        """Steps always run to their end."""

    def close(self) -> None:
        self.weights.clear()


def _dequantise(weight: Tensor) -> Floats:
    assert isinstance(weight.type, Format)
    assert weight.data is not None
    return weight.type.decode(weight.data)


def _evaluate(node: Node, sources: list[Array], spans: Spans) -> Array:
    width = node.results[0].width
    match node.op, sources:
        case View(offset=0), [x]:
            return x
        case ops.Add(), [x, other]:
            return x.reshape(-1, other.size or 1) + other.ravel()
        case ops.Multiply(), [x, other]:
            return x.reshape(-1, other.size or 1) * other.ravel()
        case ops.Activate(function), [x]:
            return _activate(x, function)
        case ops.Normalise(kind, eps), [x]:
            return _normalise(x, kind, eps)
        case ops.Hadamard(run), [x, *signs]:
            index = np.arange(run)
            matrix = np.where(np.bitwise_count(index[:, np.newaxis] & index) % 2, -1, 1) / run**0.5
            return (x * signs[0] if signs else x).reshape(-1, run) @ matrix
        case ops.MatMul(), [x, weight]:
            return x @ weight.T
        case ops.Columns(starts), [x]:
            flat = x.reshape(len(x), math.prod(x.shape[1:]))
            return flat[:, np.add.outer(starts, range(width))]
        case ops.Route(), [scores]:
            return np.argsort(-scores, kind="stable")[:, :width]
        case ops.Weigh(eps, scale), [scores, choices]:
            chosen = np.take_along_axis(scores, choices, axis=1)
            return scale * chosen / (1 if eps is None else chosen.sum(axis=1, keepdims=True) + eps)
        case ops.ExpertMatMul(scaled, biased), [x, weight, choices, *extras]:
            x = np.broadcast_to(
                x if x.ndim == 3 else x[:, np.newaxis], (*choices.shape, x.shape[-1])
            )
            y = np.empty((*choices.shape, width), np.float32)
            for expert in np.unique(choices):
                y[choices == expert] = x[choices == expert] @ weight[expert].T
            return y * (extras[0][choices] if scaled else 1) + (
                extras[-1][choices] if biased else 0
            )
        case ops.Mix(), [x, weights]:
            return (x * weights[..., np.newaxis]).sum(axis=1)
        case ops.Convolve(), [x, taps]:
            return _scan(node, spans, partial(_convolve, taps), x)
        case ops.Recur() as recurrence, _:
            return _scan(node, spans, partial(_recur, recurrence), *sources)
        case ops.Lookup() | ops.Select(), [rows, table]:
            return table[rows]
        case ops.Rope() as rope, [x]:
            return _rope(x, rope, spans)
        case ops.Attention() as attention, [query, key, value, *sinks]:
            return _attend(query, key, value, sinks, attention, spans)
    raise NotImplementedError(node.op)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _activate(x: Array, function: ops.Activation) -> Array:
    match function:
        case ops.Activation.RELU:
            return np.maximum(x, 0)
        case ops.Activation.GELU:
            return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        case ops.Activation.SILU:
            return x * _sigmoid(x)
        case ops.Activation.SIGMOID:
            return _sigmoid(x)
        case ops.Activation.TANH:
            return np.tanh(x)
        case ops.Activation.SOFTPLUS:
            return np.logaddexp(0, x)
        case ops.Activation.CLIPPED_SWISH:
            return np.minimum(x, 7) * _sigmoid(1.702 * np.minimum(x, 7))
        case ops.Activation.CLIPPED_PLUS_ONE:
            return np.clip(x, -7, 7) + 1


def _normalise(x: Array, kind: ops.Norm, eps: float = 0.0) -> Array:
    if kind is ops.Norm.SOFTMAX:
        x = np.exp(x - x.max(axis=-1, keepdims=True))
        return x / x.sum(axis=-1, keepdims=True)
    if kind is ops.Norm.LAYER:
        x = x - x.mean(axis=-1, keepdims=True)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def _rope(x: Array, op: ops.Rope, spans: Spans) -> Array:
    positions = [span.start + index for span in spans for index in range(span.count)]
    cos, sin = (turn[:, np.newaxis] for turn in op.turns(positions))
    pair = np.arange(len(op.frequencies))
    first, second = (2 * pair, 2 * pair + 1) if op.interleaved else (pair, pair + len(pair))
    turned = x.copy()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def _attend(
    query: Array, key: Array, value: Array, sinks: list[Array], op: ops.Attention, spans: Spans
) -> Array:
    results, row = [], 0
    for span in spans:
        own = np.arange(span.start, span.start + span.count)
        seen = np.arange(max(span.start + 1 - op.window, 0) if op.window else 0, own[-1] + 1)
        pages: Sequence[Any] = span.window_pages if op.window else span.pages
        places = [(pages[x // PAGE].entries, (op.layer, x % PAGE)) for x in seen]
        for index, (entries, slot) in enumerate(places[-span.count :], row):
            entries[slot] = key[index], value[index]
        keys, values = (
            np.stack(part, axis=1).repeat(query.shape[1] // key.shape[1], axis=0)
            for part in zip(*(entries[slot] for entries, slot in places), strict=True)
        )
        scores = op.scale * query[row : row + span.count].swapaxes(0, 1) @ keys.swapaxes(1, 2)
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        if op.causal:
            distance = own[:, np.newaxis] - seen
            scores[:, (distance < 0) | (distance >= (op.window or np.inf))] = -np.inf
        scores = np.dstack([scores, *(np.tile(x[:, np.newaxis], span.count) for x in sinks)])
        weights = _normalise(scores, ops.Norm.SOFTMAX)[..., : len(seen)]
        results.append((weights @ values).swapaxes(0, 1))
        row += span.count
    return np.concatenate(results)


def _scan(node: Node, spans: Spans, advance: Callable[..., Array], *sources: Array) -> Array:
    """`advance` takes a state, or None at first, and one token. It gives a state and a result."""
    results, tokens = [], zip(*sources, strict=True)
    for span in spans:
        assert span.recurrent
        state = span.recurrent.entries[node] if span.start else None
        for _ in range(span.count):
            state, result = advance(state, *next(tokens))
            results.append(result)
        span.recurrent.entries[node] = state
    return np.array(results)


def _convolve(taps: Array, earlier: Array, x: Array) -> tuple[Array, Array]:
    window = np.vstack([np.zeros_like(taps[1:]) if earlier is None else earlier, x])
    return window[1:], (window * taps).sum(axis=0)


def _recur(op: ops.Recur, state: Array, *token: Array) -> tuple[Array, Array]:
    query, key, value, decay, rate = token
    heads = np.arange(len(value))
    heads = heads % len(key) if op.tiled else heads // (len(value) // len(key))
    if state is None:
        state = np.zeros((len(value), key.shape[1], value.shape[1]), np.float32)
    state = state * np.exp(decay)[:, np.newaxis, np.newaxis]
    if op.delta:
        value = value - np.einsum("hk,hkv->hv", key[heads], state)
    state += np.einsum("hk,h,hv->hkv", key[heads], rate, value)
    return state, np.einsum("hk,hkv->hv", query[heads], state)
