import gguf
import ml_dtypes
import numpy as np
import pytest

from prism.formats import FORMATS

NEWER_THAN_THE_PACKAGE = {"F8_E4M3", "Q1_0", "Q2_0", "Q2_0_LEGACY", "PQ2_0", "PTQ1_0"}


def decode(name, raw):
    return FORMATS[name].decode(np.frombuffer(raw, np.uint8))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - NEWER_THAN_THE_PACKAGE))
def test_random_bits_decode_exactly_as_in_the_gguf_package(name):
    format, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    assert (format.id, format.weights, format.size) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    raw = np.random.default_rng(0).integers(0, 256, (50, format.row_bytes(1024)), np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(format.decode(raw), gguf.dequantize(raw, kind))


def test_every_8_bit_float():
    raw = np.arange(256, dtype=np.uint8)
    expected = raw.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(decode("F8_E4M3", raw), expected)


@pytest.mark.parametrize(
    ("name", "block", "rest", "exceptions"),
    [
        ("Q1_0", "0038 0d" + "00" * 14 + "80", -0.5, {0: 0.5, 2: 0.5, 3: 0.5, 127: 0.5}),
        ("Q2_0", "0038 e4" + "55" * 14 + "95", 0, {0: -0.5, 2: 0.5, 3: 1, 63: 0.5}),
        ("PQ2_0", "0038 e4" + "55" * 30 + "95", 0, {0: -0.5, 2: 0.5, 3: 1, 127: 0.5}),
        ("Q2_0_LEGACY", "0038 e4" + "55" * 30 + "95", 0, {0: -0.5, 2: 0.5, 3: 1, 127: 0.5}),
        (
            "PTQ1_0",
            "b92b" + "80" * 13 + "812b9c" + "80" * 6 + "d47c 0038",
            0,
            dict.fromkeys([0, 79, 89, 120], 0.5) | dict.fromkeys([1, 16, 80, 127], -0.5),
        ),
    ],
)
def test_worked_blocks(name, block, rest, exceptions):
    expected = [exceptions.get(index, rest) for index in range(FORMATS[name].weights)]
    assert decode(name, bytes.fromhex(block)).tolist() == expected
