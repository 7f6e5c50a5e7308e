import gguf
import numpy as np
import pytest

from prism.formats import FORMATS
from prism.quantization.gptq import Curvature, round_rows
from prism.quantization.grids import _to_half, group_size

# The mean squared error of llama.cpp's encoders on `gaussians(50, 512)`.
ERRORS = {
    "Q8_0": 2.84e-5, "Q6_K": 3.12e-4, "Q5_K": 1.31e-3, "Q5_1": 1.43e-3, "Q5_0": 1.81e-3,
    "Q4_K": 5.04e-3, "Q4_1": 6.06e-3, "Q4_0": 7.43e-3, "IQ4_NL": 5.82e-3, "IQ4_XS": 5.9e-3,
    "Q3_K": 0.023, "Q2_K": 0.0863, "Q2_0": 0.518,
}  # fmt: skip
each_type = pytest.mark.parametrize("format", [FORMATS[name] for name in ERRORS], ids=str)


def gaussians(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def rounded(rows, format, x=None, **options):
    """Decoded by the gguf package, if it knows the type."""
    curvature = None if x is None else Curvature.of(x.T @ x, group_size(format), 0.01)
    raw = round_rows(rows, format, curvature, **options)
    if format.name == "Q2_0":
        return format.decode(raw)
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[format.name])


def correlated(tokens, seed):
    mixing = gaussians(256, 256, seed=7) * np.geomspace(1, 0.01, 256, dtype=np.float32)[:, None]
    return gaussians(tokens, 256, seed=seed) @ mixing


def test_scales_round_exactly_as_a_cast_to_half_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for signed in (values, -values):
        np.testing.assert_array_equal(_to_half(signed), signed.astype(np.float16))


@each_type
def test_plain_rounding_is_better_than_llama_cpp_s(format):
    rows = gaussians(50, 512)
    assert np.mean((rounded(rows, format) - rows) ** 2) < ERRORS[format.name]


@each_type
def test_gptq_more_than_halves_the_error_on_inputs_that_it_never_saw(format):
    rows, unseen = gaussians(20, 256), correlated(200, seed=2)
    plain, fitted = (rounded(rows, format, x) for x in (None, correlated(2000, seed=1)))
    assert np.sum((unseen @ (fitted - rows).T) ** 2) < np.sum((unseen @ (plain - rows).T) ** 2) / 2


@each_type
def test_zeros_constants_and_extreme_sizes(format):
    sizes = np.array([[0], [1e-30], [1e-3], [1e4]], np.float32)
    rows = np.vstack([gaussians(4, 256) * sizes, np.full((2, 256), [[3], [-3]], np.float32)])
    errors = np.mean((rounded(rows, format) - rows) ** 2, axis=1)
    assert errors[0] == 0
    assert (errors < 0.25 * np.mean(rows**2, axis=1) + 1e-14).all()


SINGULAR = {
    "all dead": lambda x: 0 * x,
    "half dead": lambda x: x * (np.arange(256) % 2 == 0),
    "one token": lambda x: x[:1].repeat(len(x), axis=0),
    "twins": lambda x: x[:, :128].repeat(2, axis=1),
    "one massive": lambda x: x * np.float32(1e6) ** (np.arange(256) == 9),
}


@pytest.mark.parametrize("inputs", SINGULAR)
def test_singular_hessians(inputs):
    rows, format = gaussians(20, 256), FORMATS["Q4_K"]
    seen, unseen = (SINGULAR[inputs](gaussians(1000, 256, seed=seed)) for seed in (1, 2))
    fitted, plain = rounded(rows, format, seen) - rows, rounded(rows, format) - rows
    assert np.sum((seen @ fitted.T) ** 2) <= np.sum((seen @ plain.T) ** 2)
    assert np.sum((unseen @ fitted.T) ** 2) <= 3 * np.sum((unseen @ plain.T) ** 2)


def test_sdclip_limits_each_row_by_its_own_spread():
    rows = gaussians(2, 1024) * np.array([[1], [100]], np.float32)
    rows[:, 5] = 40 * rows.std(axis=1)
    clipped = rounded(rows, FORMATS["Q6_K"], clip=12.85)
    np.testing.assert_allclose(clipped[:, 5], 12.85 * rows.std(axis=1), rtol=0.03)
    np.testing.assert_allclose(rounded(rows, FORMATS["Q6_K"])[:, 5], rows[:, 5], rtol=0.03)
