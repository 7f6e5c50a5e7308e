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
    TANH = 5
    SOFTPLUS = 6
    CLIPPED_SWISH = 7
    """m * sigmoid(1.702 * m), where m = min(x, 7)."""
    CLIPPED_PLUS_ONE = 8
    """clip(x, -7, 7) + 1"""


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

    precise: bool = False
    """Whether to round x as finely as a backend can, even if that is slower."""


@dataclass(frozen=True)
class Columns(Op):
    """Each row of the result is a part of its token's values, from one of `starts` on."""

    starts: tuple[int, ...]


@dataclass(frozen=True)
class Route(Op):
    """The indices of each row's highest scores, best first. The lower index wins a tie."""


@dataclass(frozen=True)
class Weigh(Op):
    """The scores that a route chose, times `scale`, over their sum + `eps` unless that is None."""

    eps: float | None
    scale: float


@dataclass(frozen=True)
class ExpertMatMul(Op):
    """For each token and slot, x @ weight[expert].T * scale[expert] + bias[expert]."""

    scaled: bool = False
    biased: bool = False


@dataclass(frozen=True)
class Mix(Op):
    """The weighted sum of each token's slots, in their order."""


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
    temperature: tuple[float, int] = (0.0, 1)
    """With (t, n), the magnitude is also multiplied by 1 + t * log(1 + position // n)."""

    def turns(self, positions: ArrayLike) -> tuple[Floats, Floats]:
        """Scaled cosines and sines [positions, pairs]. Far positions need float64 angles."""
        angles = np.outer(np.asarray(positions), np.array(self.frequencies))
        growth, period = self.temperature
        magnitude = self.magnitude * (1 + growth * np.log1p(np.c_[positions] // period))
        cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
        return cos.astype(np.float32), sin.astype(np.float32)


@dataclass(frozen=True)
class Attention(Op):
    """Stores each token's keys and values, then attends to its sequence up to itself.

    Nodes with the same `layer`, keys, values and window share one store.
    """

    layer: int
    scale: float
    window: int = 0
    """If set, a token sees only this many positions, its own included."""
    softcap: float = 0.0
    """If set, scaled scores become softcap * tanh(score / softcap)."""
    causal: bool = True
    """If not, a token sees all of its span, which must be the whole sequence."""
    bits: int = 16
    """In each stored key and value: 16 or 8."""


@dataclass(frozen=True)
class Convolve(Op):
    """Along a sequence, each channel alone. The last tap meets the current token."""


@dataclass(frozen=True)
class Recur(Op):
    """A linear recurrence on a matrix S [key, value] for each head, which starts at zero:

    S *= exp(decay)
    S += outer(key, rate * (value - key @ S if delta else value))
    result = query @ S
    """

    delta: bool
    tiled: bool
    """Whether head h takes query and key h % key_heads, rather than h // (heads / key_heads)."""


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
    _require(_is_constant(signs, x.width), x, signs)
    return _apply(Hadamard(run), [x, signs], x.shape)


def matmul(x: Tensor, weight: Tensor, precise: bool = False) -> Tensor:
    _require(len(x.shape) == 2 and _is_matrix(weight) and x.width == weight.width, x, weight)
    return _apply(MatMul(precise), [x, weight], (x.shape[0], weight.shape[0]))


def scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else multiply(x, constant(np.full(x.width, factor)))


def columns(x: Tensor, start: int, width: int) -> Tensor:
    _require(0 <= start <= x.width - width, x)
    starts = range(start, math.prod(x.shape[1:]), x.width)
    return _apply(Columns(tuple(starts)), [x], (*x.shape[:-1], width))


def reorder_heads(x: Tensor, order: Sequence[int]) -> Tensor:
    """Head i of the result is head order[i] of x."""
    _require(len(x.shape) == 3 and sorted(order) == list(range(x.shape[1])), x)
    return _apply(Columns(tuple(int(head) * x.width for head in order)), [x], x.shape)


def route(scores: Tensor, slots: int) -> Tensor:
    """From [tokens, experts], the experts for each token: integers [tokens, slots]."""
    _require(len(scores.shape) == 2 and slots <= scores.width, scores)
    choices = _apply(Route(), [scores], (scores.shape[0], slots))
    choices.type = I32
    return choices


def weigh(scores: Tensor, choices: Tensor, eps: float | None = 0.0, scale: float = 1.0) -> Tensor:
    _require(scores.shape == _routed_scores(choices).shape, scores, choices)
    return _apply(Weigh(eps, scale), [scores, choices], choices.shape)


def expert_matmul(
    x: Tensor,
    weight: Tensor,
    choices: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Gives [tokens, slots, rows]. `x` has a row for each token, or for each token and slot.

    The weight is [experts, rows, width], and a scale or a bias is [experts, rows].
    """
    _require(weight.data is not None and len(weight.shape) == 3, weight)
    experts, rows, width = weight.shape
    _require(x.shape in ((choices.shape[0], width), (*choices.shape, width)), x, weight, choices)
    _require(_routed_scores(choices).width == experts, weight, choices)
    extras = [extra for extra in (scale, bias) if extra]
    _require(all(_is_constant(extra, experts, rows) for extra in extras), weight, *extras)
    op = ExpertMatMul(scale is not None, bias is not None)
    return _apply(op, [x, weight, choices, *extras], (*choices.shape, rows))


def mix(x: Tensor, weights: Tensor) -> Tensor:
    """[tokens, slots, width] by [tokens, slots]."""
    _require(len(x.shape) == 3 and weights.shape == x.shape[:2], x, weights)
    _require(weights.data is None and weights.type == F32, weights)
    return _apply(Mix(), [x, weights], (x.shape[0], x.width))


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    _require(ids.type == I32 and _is_matrix(table), ids, table)
    return _apply(Lookup(), [ids, table], (ids.shape[0], table.width))


def select(rows: Tensor, x: Tensor) -> Tensor:
    _require(rows.type == I32 and x.type == F32, rows, x)
    return _apply(Select(), [rows, x], (rows.shape[0], *x.shape[1:]))


def split_heads(x: Tensor, heads: int) -> Tensor:
    _require(len(x.shape) == 2 and x.width % heads == 0, x)
    return x.view((x.shape[0], heads, x.width // heads))


def merge_heads(x: Tensor) -> Tensor:
    return x.view((x.shape[0], math.prod(x.shape[1:])))


def rope(x: Tensor, op: Rope) -> Tensor:
    _require(len(x.shape) == 3 and 0 < 2 * len(op.frequencies) <= x.width, x)
    return _apply(op, [x], x.shape)


def attention(
    query: Tensor, key: Tensor, value: Tensor, op: Attention, sinks: Tensor | None = None
) -> Tensor:
    """Takes [tokens, heads, width] and gives the heads' results side by side.

    A sink is one more score in a head's softmax, with no value.
    """
    _require(all(len(x.shape) == 3 for x in (query, key, value)), query, key, value)
    tokens, heads, width = query.shape
    _require(key.shape == (tokens, value.shape[1], width) and value.shape[0] == tokens, key, value)
    _require(heads % key.shape[1] == 0, query, key)
    _require(op.window >= 0 and (op.causal or not op.window), query)
    _require(sinks is None or _is_constant(sinks, heads), query)
    sources = [query, key, value, *([sinks] if sinks else [])]
    return _apply(op, sources, (tokens, heads * value.width))


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    """[tokens, channels] by a constant [taps, channels]. Zeros precede a sequence."""
    _require(len(x.shape) == 2 and _is_constant(taps, taps.shape[0], x.width), x, taps)
    _require(taps.shape[0] > 0, taps)
    return _apply(Convolve(), [x, taps], x.shape)


def recur(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, op: Recur
) -> Tensor:
    """Queries and keys are [tokens, key heads, key width], and `decay` and `rate` [tokens, heads].

    The values, and the result, are [tokens, heads, value width].
    """
    sources = [query, key, value, decay, rate]
    _require(len(query.shape) == len(value.shape) == 3 and query.shape == key.shape, *sources)
    _require(decay.shape == rate.shape == (query.shape[0], value.shape[1]), *sources)
    _require(value.shape[0] == query.shape[0] and value.shape[1] % query.shape[1] == 0, *sources)
    return _apply(op, sources, value.shape)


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


def _routed_scores(choices: Tensor) -> Tensor:
    _require(choices.node is not None and isinstance(choices.node.op, Route), choices)
    assert choices.node
    return choices.node.sources[0]


def _is_constant(x: Tensor, *shape: int) -> bool:
    return x.data is not None and x.type == F32 and x.shape == shape


def _is_matrix(weight: Tensor) -> bool:
    return weight.data is not None and len(weight.shape) == 2


def _require(condition: bool, *operands: Tensor) -> None:
    if not condition:
        raise GraphError(f"these operands do not fit their op: {', '.join(map(repr, operands))}")
