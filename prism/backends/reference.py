"""Every op in a few lines of NumPy, unfused, on dequantised weights: the right answer, slowly."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prism.backends.interface import PAGE, Span
from prism.formats import Format
from prism.formats.fields import Floats
from prism.graph import Graph, Op, Tensor, ops
from prism.graph.tensor import View

Array = Any


class ReferencePage:
    """Maps a layer and a place in the page to a key and a value."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, int], tuple[Array, Array]] = {}

    def copy(self) -> "ReferencePage":
        page = ReferencePage()
        page.entries.update(self.entries)
        return page


Spans = Sequence[Span[ReferencePage]]


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights = {x: _dequantise(x) for x in graph.leaves if x.data is not None}

    def new_page(self) -> ReferencePage:
        return ReferencePage()

    def run(self, spans: Spans, inputs: Mapping[Tensor, Array]) -> list[Floats]:
        values = {**self.weights, **inputs}
        for node in self.graph.nodes:
            (result,) = node.results
            value = _evaluate(node.op, [values[x] for x in node.sources], spans)
            values[result] = value.astype(np.float32).reshape(-1, *result.shape[1:])
        return [values[x] for x in self.graph.outputs]

    def interrupt(self) -> None:
        """Steps always run to their end."""

    def close(self) -> None:
        self.weights.clear()


def _dequantise(weight: Tensor) -> Floats:
    assert isinstance(weight.type, Format)
    assert weight.data is not None
    return weight.type.decode(weight.data)


def _evaluate(op: Op, sources: list[Array], spans: Spans) -> Array:
    match op, sources:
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
        case ops.Lookup() | ops.Select(), [rows, table]:
            return table[rows]
        case ops.Rope() as rope, [x]:
            return _rope(x, rope, spans)
        case ops.Attention() as attention, [query, key, value]:
            return _attend(query, key, value, attention, spans)
    raise NotImplementedError(op)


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


def _attend(query: Array, key: Array, value: Array, op: ops.Attention, spans: Spans) -> Array:
    results, row = [], 0
    for span in spans:
        places = [
            (span.pages[position // PAGE].entries, (op.layer, position % PAGE))
            for position in range(span.start + span.count)
        ]
        for index, (entries, slot) in enumerate(places[span.start :], row):
            entries[slot] = key[index], value[index]
        keys, values = (
            np.stack(part, axis=1).repeat(query.shape[1] // key.shape[1], axis=0)
            for part in zip(*(entries[slot] for entries, slot in places), strict=True)
        )
        scores = op.scale * query[row : row + span.count].swapaxes(0, 1) @ keys.swapaxes(1, 2)
        scores[:, ~np.tri(span.count, len(places), span.start, bool)] = -np.inf
        results.append((_normalise(scores, ops.Norm.SOFTMAX) @ values).swapaxes(0, 1))
        row += span.count
    return np.concatenate(results)
