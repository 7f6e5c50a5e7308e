import numpy as np
import pytest

from prism.formats import FORMATS, FloatFormat
from prism.graph import Tensor, ops
from prism.graph.ops import Activation
from tests.backends import harness
from tests.backends.harness import (
    activation,
    assert_same,
    check,
    error,
    normal,
    reference,
    run,
    running,
    weight,
)

INT8_ERROR = 1e-4
# Weights and inputs are each rounded to steps of at most 1/5792 of their root mean square.
INT16_ERROR = 2 / (12 * 5792**2)
HALVES = ["F16", "BF16"]


def exact_in_int8(tokens, width, run_length=32):
    """Inputs that lose nothing as int8, so that any error is the kernel's own."""
    rng = np.random.default_rng(1)
    groups = rng.integers(-127, 128, (tokens, width // run_length, run_length))
    groups[..., 5::32] = rng.choice([-127, 127], (*groups.shape[:2], 1))
    return (groups * 2.0 ** rng.integers(-9, -5, (tokens, width // run_length, 1))).reshape(
        tokens, -1
    )


@pytest.mark.parametrize("type", FORMATS)
def test_every_type_in_every_tile(backend, type):
    width = 512 if FORMATS[type].weights > 32 else 96
    w, x, ids = weight(type, 75, width), activation(29, width), ops.indices("ids", 29)
    inputs = {
        x: exact_in_int8(29, width, 256 if FORMATS[type].weights == 256 else 32),
        ids: np.r_[0, 31, 32, 74, 1:75:3],
    }
    outputs = ops.matmul(x, w), ops.lookup(ids, w)
    product, rows = reference(outputs, inputs)
    with running(*outputs) as program:
        whole, looked_up = run(program, inputs)
        assert error(whole, product) < (INT16_ERROR if type in HALVES else 1e-11)
        np.testing.assert_array_equal(looked_up, rows)
        for count in (*range(1, 13), *range(24, 29)):
            part, _ = run(program, {tensor: values[:count] for tensor, values in inputs.items()})
            assert_same(part, whole[:count], gpu_limit=1e-12)
    with running(*outputs, repack=False) as program:
        np.testing.assert_array_equal(run(program, inputs)[0], whole)


@pytest.mark.parametrize("type", FORMATS)
def test_every_bit_pattern_of_a_scale(backend, type):
    format = FORMATS[type]
    raw = np.random.default_rng(0).integers(0, 256, (512, format.row_bytes(256)), np.uint8)
    ids, inputs = ops.indices("ids", 512), np.arange(512)
    with running(ops.lookup(ids, Tensor((512, 256), format, data=raw))) as program:
        (rows,) = run(program, {ids: inputs})
    with np.errstate(all="ignore"):
        # A GPU takes float32 values below 1.2e-38 for zeros.
        np.testing.assert_allclose(rows, format.decode(raw), rtol=0, atol=harness.on_gpu * 2e-37)


@pytest.mark.parametrize("type", ["Q8_0", "IQ4_NL", "Q6_K", "Q5_K", "Q4_0", "IQ3_XXS"])
def test_the_largest_products_do_not_saturate(backend, type):
    w, x = weight(type, 32, 256), activation(32, 256)
    values = w.type.decode(w.data)
    check([ops.matmul(x, w)], {x: np.where(values < values.mean(), -127.0, 127.0)})


def floats_as(type, values):
    bits = values.astype("<f2") if type == "F16" else (values.view("<u4") >> 16).astype("<u2")
    return Tensor(values.shape, FORMATS[type], data=bits.view(np.uint8))


@pytest.mark.parametrize("type", HALVES)
@pytest.mark.parametrize("nonzero", [1, 2, 4, 5, 32])
def test_the_largest_products_of_shorts_do_not_overflow(isa, type, nonzero):
    """Each input is parallel to its weights, whose sizes sweep a whole power of two."""
    signs = np.sign(normal(64)) * (np.arange(64) % 32 < nonzero)
    w = floats_as(type, np.float32(np.arange(1024, 2048)[:, np.newaxis] / 1024 * signs))
    x = activation(2, 64)
    check([ops.matmul(x, w)], {x: np.array([signs, -signs])}, 3 * INT16_ERROR)


@pytest.mark.parametrize("type", HALVES)
def test_an_outlier_costs_the_rest_of_its_row_no_precision(isa, type):
    weights, values = normal(32, 512), normal(4, 512, seed=1)
    weights[:, :32], values[:, 32:64] = 0, 0
    weights[:, 40], values[:, 5] = 1e4, 1e4
    x = activation(4, 512)
    check([ops.matmul(x, floats_as(type, weights))], {x: values}, INT16_ERROR)


@pytest.mark.parametrize("type", HALVES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_half_or_an_input_that_is_not_finite_shows_only_where_it_is_used(isa, type, bad):
    weights, values, x = normal(32, 64), normal(3, 64), activation(3, 64)
    weights[7, 33], weights[8], values[1, 2], values[2] = bad, 0, bad, 0
    with running(ops.matmul(x, floats_as(type, weights))) as program:
        (y,) = run(program, {x: values})
    np.testing.assert_array_equal(np.isfinite(y), np.outer([1, 0, 1], np.arange(32) != 7))
    assert y[0, 8] == y[2, 0] == 0


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
@pytest.mark.parametrize("function", Activation)
@pytest.mark.parametrize("rows", [64, 45])
def test_epilogue(backend, type, function, rows):
    x, gate, residual = activation(19, 64), activation(19, rows), activation(19, rows)
    y = ops.matmul(x, weight(type, rows, 64))
    y = ops.add(ops.multiply(y, ops.constant(5 * normal(rows))), ops.constant(normal(rows, seed=1)))
    y = ops.add(residual, ops.multiply(ops.activate(y, function), gate))
    inputs = {x: exact_in_int8(19, 64), gate: normal(19, rows), residual: normal(19, rows, seed=2)}
    check([y], inputs)


@pytest.mark.parametrize(
    "types", [("Q4_0", "Q8_0", "Q5_1"), ("F16", "BF16", "Q8_0"), ("Q8_0", "F32", "F16")]
)
@pytest.mark.parametrize("tokens", [1, 300])
def test_gated_feed_forward(backend, types, tokens):
    x = activation(tokens, 64)
    gate, up = (ops.matmul(x, weight(type, 96, 64, seed)) for seed, type in enumerate(types[:2]))
    hidden = ops.multiply(ops.activate(gate, Activation.SILU), up)
    check([ops.matmul(hidden, weight(types[2], 40, 96))], {x: normal(tokens, 64)}, 3 * INT8_ERROR)


@pytest.mark.parametrize("tokens", [1, 30])
def test_a_precise_matmul_has_a_scale_for_every_32_inputs(isa, tokens):
    x, w = activation(tokens, 256), weight("Q6_K", 32, 256)
    inputs = {x: exact_in_int8(tokens, 256)}
    (precise,) = check([ops.matmul(x, w, precise=True)], inputs)
    (coarse,) = check([ops.matmul(x, w)], inputs, 3 * INT8_ERROR)
    assert error(coarse, precise) > 1e-6


def test_one_input_feeds_matmuls_that_want_it_in_three_forms(backend):
    x = activation(3, 512)
    normed = ops.normalise(x, ops.Norm.RMS)
    hidden = ops.matmul(normed, weight("Q6_K", 256, 512))
    outputs = [ops.matmul(normed, weight(type, 32, 512)) for type in ("Q8_0", "F16")]
    check(
        [*outputs, ops.matmul(hidden, weight("Q3_K", 32, 256))], {x: normal(3, 512)}, 2 * INT8_ERROR
    )


@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "F8_E4M3"])
def test_floats_take_any_width(backend, type):
    assert isinstance(FORMATS[type], FloatFormat)
    x = activation(21, 37)
    check([ops.matmul(x, weight(type, 3, 37))], {x: normal(21, 37)})


@pytest.mark.parametrize("size", [1e-20, 1e6, 1e20])
def test_inputs_far_outside_the_range_of_a_half(backend, size):
    x = activation(2, 64)
    check([ops.matmul(x, weight("Q4_0", 32, 64))], {x: size * normal(2, 64)}, INT8_ERROR)


def test_zeros_stay_zeros_and_a_nan_stays_in_its_row(backend):
    x, values = activation(3, 64), normal(3, 64)
    values[0], values[1, 40] = 0, np.nan
    with running(ops.matmul(x, weight("Q4_1", 32, 64))) as program:
        (y,) = run(program, {x: values})
    assert (y[0] == 0).all()
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[2]).all()


@pytest.mark.parametrize("token", [-1, 10])
def test_an_id_outside_the_table_never_reaches_the_kernel(backend, token):
    ids = ops.indices("ids", 1)
    with (
        running(ops.lookup(ids, weight("F32", 10, 8))) as program,
        pytest.raises(ValueError, match="from 0 to 9"),
    ):
        run(program, {ids: np.array([token])})


@pytest.mark.parametrize("repack", [True, False])
def test_rows_that_were_looked_up_in_the_file_are_let_go_unless_it_is_the_only_copy(repack):
    ids, table, released = ops.indices("ids", 40), weight("F16", 40, 32), []
    with running(ops.lookup(ids, table), release=released.append, repack=repack) as program:
        for _ in range(5):
            run(program, {ids: np.arange(40)})
    assert [x is table.data for x in released] == [True] * 2 * repack
