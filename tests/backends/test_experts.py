import numpy as np
import pytest

from prism.graph import Tensor, ops
from prism.graph.ops import Activation
from tests.backends.harness import (
    activation,
    assert_cuts_do_not_matter,
    check,
    normal,
    run,
    running,
    weight,
)

TOKENS, EXPERTS = 150, 37


def experts(type, rows, columns, part=slice(None), seed=0):
    flat = weight(type, EXPERTS * rows, columns, seed)
    data = flat.data.reshape(EXPERTS, rows, -1)[:, part]
    return Tensor((*data.shape[:2], columns), flat.type, data=data)


def block(type, width, hidden, extras):
    x, scores = activation(TOKENS, width), activation(TOKENS, EXPERTS)
    choices = ops.route(scores, 3)

    def linear(x, w):
        scale, bias = (ops.constant(normal(*w.shape[:2], seed=seed)) for seed in (1, 2))
        return ops.expert_matmul(x, w, choices, *((scale, bias) if extras else ()))

    halves = slice(hidden), slice(hidden, None)
    gate, up = (linear(x, experts(type, 2 * hidden, width, half)) for half in halves)
    y = ops.multiply(ops.activate(gate, Activation.SILU), up)
    y = linear(y, experts(type, width, hidden, seed=1))
    y = ops.add(x, ops.mix(y, ops.weigh(scores, choices, 0.5 if extras else None, scale=2.5)))
    # Some experts are popular enough for wide tiles, and some are never chosen.
    popularity = np.linspace(-2, 2, EXPERTS, dtype=np.float32)
    return y, {x: normal(TOKENS, width), scores: np.exp(normal(TOKENS, EXPERTS) + popularity)}


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("type", "width", "hidden", "limit"),
    [("F32", 40, 19, 1e-11), ("Q8_0", 64, 96, 3e-4), ("Q6_K", 256, 256, 5e-4)],
)
def test_a_block_of_experts(backend, type, width, hidden, limit, extras):
    y, inputs = block(type, width, hidden, extras)
    (packed,) = check([y], inputs, limit)
    np.testing.assert_array_equal(check([y], inputs, limit, repack=False)[0], packed)
    assert_cuts_do_not_matter(y, inputs, (1, 2, 30, 117), threads=3)


def test_ties_negatives_and_nan_still_give_distinct_experts(backend):
    scores = activation(4, 5)
    values = [[1, 3, 3, 0, 3], [-4, -1, -np.inf, -2, -3], [-0.0, 0, -0.0, 0, 0], [np.nan] * 5]
    with running(ops.route(scores, 3)) as program:
        (choices,) = run(program, {scores: np.array(values)})
    assert choices.tolist() == [[1, 2, 4], [1, 3, 4], [0, 1, 2], [0, 1, 2]]
