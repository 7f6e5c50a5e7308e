"""The ops that models are made of, and functions that add them to a graph with shapes checked.

Activations are float32 [tokens, width] or [tokens, heads, width]. Kernels check no bounds, so
every shape is checked here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from prism.formats import F32
from prism.formats.fields import Floats
from prism.graph.tensor import I32, GraphError, Node, Op, Rows, Tensor


class InPlace(Op):
    """An op that reads each part of a source before it writes that part of the result."""

    def overwrites(self, slot: int) -> bool:
        return True


@dataclass(frozen=True)
class Add(InPlace):
    pass


@dataclass(frozen=True)
class Multiply(InPlace):
    pass


class Activation(Enum):
    RELU = 1
    GELU = 2
    """The tanh form."""
    SILU = 3
    SIGMOID = 4


@dataclass(frozen=True)
class Activate(InPlace):
    function: Activation


class Norm(Enum):
    RMS = 1
    LAYER = 2
    SOFTMAX = 3


@dataclass(frozen=True)
class Normalise(InPlace):
    kind: Norm
    eps: float = 0.0


@dataclass(frozen=True)
class Hadamard(InPlace):
    """Flips any signs given, then applies the orthonormal Walsh-Hadamard transform to each run."""

    run: int


@dataclass(frozen=True)
class MatMul(Op):
    """x @ weight.T"""


@dataclass(frozen=True)
class Lookup(Op):
    """The rows of a weight that some ids name."""


@dataclass(frozen=True)
class Select(Op):
    """The rows of an activation that some indices name."""


@dataclass(frozen=True)
class Rope(InPlace):
    """Turns pair i of each head by position * frequencies[i]. Later dimensions pass through."""

    frequencies: tuple[float, ...]
    interleaved: bool
    """Whether a pair is two neighbours, rather than i and i + len(frequencies)."""
    magnitude: float = 1.0

    def turns(self, positions: ArrayLike) -> tuple[Floats, Floats]:
        """Scaled cosines and sines [positions, pairs]. Far positions need float64 angles."""
        angles = np.outer(np.asarray(positions), np.array(self.frequencies))
        cos, sin = self.magnitude * np.cos(angles), self.magnitude * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


@dataclass(frozen=True)
class Attention(Op):
    """Stores each token's keys and values, then attends to its sequence up to itself."""

    layer: int
    scale: float


def constant(values: ArrayLike, name: str = "") -> Tensor:
    array = np.ascontiguousarray(values, np.float32)
    return Tensor(array.shape, name=name, data=array.view(np.uint8))


def indices(name: str, count: int, rows: Rows = Rows.TOKENS) -> Tensor:
    return Tensor((count,), I32, name, rows, is_input=True)


def add(x: Tensor, other: Tensor) -> Tensor:
    return _elementwise(Add(), x, other)


def multiply(x: Tensor, other: Tensor) -> Tensor:
    return _elementwise(Multiply(), x, other)


def activate(x: Tensor, function: Activation) -> Tensor:
    return _apply(Activate(function), [x], x.shape)


def normalise(x: Tensor, kind: Norm, eps: float = 0.0) -> Tensor:
    return _apply(Normalise(kind, eps), [x], x.shape)


def hadamard(x: Tensor, run: int, signs: Tensor | None = None) -> Tensor:
    _require(run.bit_count() == 1 and run > 0 and x.width % run == 0, x)
    if signs is None:
        return _apply(Hadamard(run), [x], x.shape)
    _require(signs.data is not None and signs.type == F32 and signs.shape == (x.width,), x, signs)
    return _apply(Hadamard(run), [x, signs], x.shape)


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    _require(len(x.shape) == 2 and _is_matrix(weight) and x.width == weight.width, x, weight)
    return _apply(MatMul(), [x, weight], (x.shape[0], weight.shape[0]))


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    _require(ids.type == I32 and _is_matrix(table), ids, table)
    return _apply(Lookup(), [ids, table], (ids.shape[0], table.width))


def select(rows: Tensor, x: Tensor) -> Tensor:
    _require(rows.type == I32 and x.type == F32, rows, x)
    return _apply(Select(), [rows, x], (rows.shape[0], *x.shape[1:]))


def split_heads(x: Tensor, heads: int) -> Tensor:
    _require(len(x.shape) == 2 and x.width % heads == 0, x)
    return x.view((x.shape[0], heads, x.width // heads))


def rope(x: Tensor, op: Rope) -> Tensor:
    _require(len(x.shape) == 3 and 0 < 2 * len(op.frequencies) <= x.width, x)
    return _apply(op, [x], x.shape)


def attention(query: Tensor, key: Tensor, value: Tensor, op: Attention) -> Tensor:
    """Takes [tokens, heads, width] and gives the heads' results side by side."""
    _require(all(len(x.shape) == 3 for x in (query, key, value)), query, key, value)
    tokens, heads, width = query.shape
    _require(key.shape == (tokens, value.shape[1], width) and value.shape[0] == tokens, key, value)
    _require(heads % key.shape[1] == 0, query, key)
    return _apply(op, [query, key, value], (tokens, heads * value.width))


def _elementwise(op: Op, x: Tensor, other: Tensor) -> Tensor:
    """`other` is like x, or is a weight of L rows, where row r of x takes row r mod L."""
    if other.data is None:
        _require(other.shape == x.shape and other.rows == x.rows and other.type == F32, x, other)
    else:
        lanes, rows_per_token = math.prod(other.shape[:-1]), math.prod(x.shape[1:-1])
        _require(other.type == F32 and other.width == x.width, x, other)
        _require(rows_per_token % lanes == 0, x, other)
    return _apply(op, [x, other], x.shape)


def _apply(op: Op, sources: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    _require(sources[0].data is None and min(shape) > 0, *sources)
    result = Tensor(shape, rows=sources[0].rows)
    Node(op, tuple(sources), (result,))
    return result


def _is_matrix(weight: Tensor) -> bool:
    return weight.data is not None and len(weight.shape) == 2


def _require(condition: bool, *operands: Tensor) -> None:
    if not condition:
        raise GraphError(f"these operands do not fit their op: {', '.join(map(repr, operands))}")
