import numpy as np
import pytest

from prism.graph import ops
from prism.graph.ops import Activation, Norm
from prism.graph.tensor import Rows
from tests.backends.harness import activation, check, error, normal, reference, run, running


@pytest.mark.parametrize("kind", Norm)
@pytest.mark.parametrize("width", [3, 32, 77, 1000])
@pytest.mark.parametrize("keeps_sum", [False, True])
def test_row_op_with_residual_weight_lanes_and_bias(backend, kind, width, keeps_sum):
    shape = (9, 6, width)
    x, residual = activation(*shape), activation(*shape)
    total = ops.add(x, residual)
    y = ops.multiply(ops.normalise(total, kind, eps=0.1), ops.constant(normal(3, width)))
    y = ops.add(y, ops.constant(normal(width, seed=1) / width))
    inputs = {x: 3 + normal(*shape, seed=2), residual: normal(*shape, seed=3)}
    check([y, total] if keeps_sum else [y], inputs)


def test_a_masked_entry_gets_exactly_nothing(backend):
    x = activation(1, 4)
    (y,) = check([ops.normalise(x, Norm.SOFTMAX)], {x: np.array([[1e4, -np.inf, 1e4, -1e4]])})
    assert y.tolist() == [[0.5, 0, 0.5, 0]]


@pytest.mark.parametrize("function", Activation)
def test_activations_over_their_whole_range(backend, function):
    values = np.r_[np.linspace(-30, 30, 999), -1e10, -200, 200, 1e10].astype(np.float32)[None]
    x = activation(*values.shape)
    y = ops.activate(x, function)
    with running(y) as program:
        (actual,) = run(program, {x: values})
    np.testing.assert_allclose(actual, reference([y], {x: values})[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(64, 32), (128, 64), (80, 40), (96, 9), (2, 1)])
@pytest.mark.parametrize("in_place", [False, True])
def test_rope(backend, interleaved, width, pairs, in_place):
    x, values = activation(5, 3, width), normal(5, 3, width)
    y = ops.rope(x, ops.Rope(tuple(0.7 ** np.arange(pairs)), interleaved, magnitude=1.2))
    with running(*([y] if in_place else [y, x])) as program:
        for start in (0, 254, 2043):
            expected = reference([y], {x: values}, start)[0]
            assert error(run(program, {x: values}, start)[0], expected) < 1e-13


@pytest.mark.parametrize(
    ("width", "run_length"), [(5, 1), (12, 4), (96, 32), (192, 64), (2048, 1024)]
)
def test_hadamard(backend, width, run_length):
    x, signs = activation(3, width), ops.constant(np.sign(normal(width)))
    outputs = [ops.hadamard(x, run_length, signs), ops.multiply(ops.hadamard(x, run_length), signs)]
    check(outputs, {x: normal(3, width, seed=1)})


def test_hadamard_by_hand(backend):
    x = activation(1, 4)
    y = ops.hadamard(x, 4, ops.constant([1, -1, 1, 1]))
    assert check([y], {x: np.array([[1.0, 2, 3, 4]])})[0].tolist() == [[3, 1, -4, 2]]


def test_selecting_some_rows_or_none(backend):
    x, rows, values = activation(7, 33), ops.indices("rows", 3, Rows.OUTPUTS), normal(7, 33)
    with running(ops.select(rows, x)) as program:
        for picks in ([6, 0, 6], [2], []):
            (y,) = run(program, {x: values, rows: np.array(picks, int)})
            np.testing.assert_array_equal(y, values[picks])


def test_columns_and_reordered_heads(backend):
    x, values = activation(3, 4, 50), normal(3, 4, 50)
    outputs = [ops.columns(x, 7, 35), ops.reorder_heads(x, [2, 0, 3, 1])]
    columns, reordered = check(outputs, {x: values})
    np.testing.assert_array_equal(columns, values[..., 7:42])
    np.testing.assert_array_equal(reordered, values[:, [2, 0, 3, 1]])
