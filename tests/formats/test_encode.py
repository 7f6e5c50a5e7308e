import gguf
import numpy as np
import pytest

from prism.formats import FORMATS
from prism.formats.blocks import Factors
from prism.formats.fields import Integers
from tests.weights import random_weights

WRITABLE = [
    name
    for name, format in FORMATS.items()
    if isinstance(getattr(format, "codes", None), Integers) and not name.endswith("FP4")
]


def factors(scale, blocks, groups):
    return scale and Factors(
        scale.block.read(blocks, 1), scale.groups and scale.groups.read(blocks, groups)
    )


@pytest.mark.parametrize("name", WRITABLE)
def test_writing_what_was_read_gives_every_bit_back(name):
    format = FORMATS[name]
    blocks = random_weights(format, (64, format.weights), np.random.default_rng(0))
    groups = format.weights // format.group
    parts = (factors(scale, blocks, groups) for scale in (format.scale, format.minimum))
    written = format.encode_blocks(format.codes.read(blocks, format.weights), *parts)
    np.testing.assert_array_equal(written, blocks)


@pytest.mark.parametrize("name", ["F32", "F16"])
def test_floats_round_as_in_the_gguf_package(name):
    values = np.random.default_rng(0).normal(size=(3, 5, 40)).astype(np.float32)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(FORMATS[name].encode(values), expected.view(np.uint8))


@pytest.mark.parametrize("name", WRITABLE)
def test_rescaling_multiplies_each_row(name):
    format, by = FORMATS[name], np.array([2, 1, 4], np.float32)
    raw = random_weights(format, (3, 512), np.random.default_rng(0))
    rescaled = format.decode(format.rescale(raw, by))
    np.testing.assert_array_equal(rescaled, format.decode(raw) * by[:, np.newaxis])
