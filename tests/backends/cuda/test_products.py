"""Matmuls of a prompt, which unpack their weights for cuBLAS, and those too large for one go."""

import numpy as np
import pytest

from prism.backends.cuda import unpacking, weights
from prism.backends.cuda.assembler import FEW
from prism.formats import FORMATS
from prism.graph import ops
from prism.graph.ops import Activation
from tests.backends import harness
from tests.backends.harness import activation, check, error, gpu_program, normal, run, weight
from tests.backends.test_matmul import exact_in_int8

HALVES_ERROR = 2e-7
"""Each side adds about 2 ** -24."""


@pytest.fixture(autouse=True)
def on_gpu(gpu, monkeypatch):
    monkeypatch.setattr(harness, "on_gpu", True)


@pytest.mark.parametrize("type", FORMATS)
def test_every_type(type):
    width = {1: 131, 32: 288}.get(FORMATS[type].weights, 512)
    x = activation(FEW + 1, width)
    values = normal(*x.shape) if width == 131 else exact_in_int8(*x.shape)
    check([ops.matmul(x, weight(type, 45, width))], {x: values}, HALVES_ERROR)


@pytest.mark.parametrize("type", ["F16", "Q4_0"])
def test_each_row_is_scaled_to_fit_in_halves(type):
    x, w = activation(41, 64), weight(type, 32, 64)
    values = exact_in_int8(41, 64) * 2.0 ** np.c_[-60:61:3]
    values[7], values[8, 3] = 0, np.nan
    with gpu_program(ops.matmul(x, w)) as program:
        (y,) = run(program, {x: values})
    assert (y[7] == 0).all()
    assert np.isnan(y[8]).all()
    expected = values @ w.type.decode(w.data).T
    assert max(error(y[row], expected[row]) for row in {*range(41)} - {7, 8}) < 2 * HALVES_ERROR


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_weights_that_load_and_unpack_in_slices(monkeypatch, tokens):
    monkeypatch.setattr(unpacking, "_UNPACKED_BYTES", 1 << 15)
    monkeypatch.setattr(weights, "_SLICE_BYTES", 1 << 12)
    x = activation(tokens, 64)
    gate, up = (ops.matmul(x, weight("Q8_0", 150, 64, seed)) for seed in (0, 1))
    y = ops.multiply(ops.activate(gate, Activation.SILU), up)
    check([y], {x: exact_in_int8(tokens, 64)}, 4 * HALVES_ERROR)


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_matmuls_of_one_input_keep_their_own_epilogues(tokens):
    x = activation(tokens, 64)
    outputs = [
        ops.add(ops.matmul(x, weight("Q4_0", rows, 64, rows)), ops.constant(normal(rows)))
        for rows in (70, 32, 5, 33)
    ]
    check(outputs, {x: exact_in_int8(tokens, 64)}, HALVES_ERROR)


@pytest.mark.parametrize("tokens", [1, 5])
def test_rows_with_more_chunks_than_a_block_has_warps(tokens):
    x = activation(tokens, 11008)
    gate, up = (ops.matmul(x, weight("Q4_0", 32, 11008, seed)) for seed in (0, 1))
    outputs = [ops.multiply(gate, up), ops.matmul(x, weight("Q8_0", 40, 11008))]
    check(outputs, {x: exact_in_int8(tokens, 11008)})


@pytest.mark.parametrize("keeps_x", [False, True])
@pytest.mark.parametrize(("type", "width"), [("Q4_1", 96), ("Q8_0", 6176), ("Q2_K", 512)])
def test_a_norm_before_the_matmuls_of_one_token(type, width, keeps_x):
    x, gains = activation(1, width), 2.0 ** np.round(normal(width))
    normed = ops.multiply(ops.normalise(x, ops.Norm.RMS, eps=0.3), ops.constant(gains))
    gate, up, alone = (ops.matmul(normed, weight(type, 64, width, seed)) for seed in range(3))
    hidden = ops.add(ops.multiply(ops.activate(gate, Activation.SILU), up), alone)
    y = ops.matmul(hidden, weight("F32", width, 64))
    check([ops.add(x, y) if keeps_x else y], {x: exact_in_int8(1, width) / gains})
