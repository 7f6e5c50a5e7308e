import gguf
import numpy as np
import pytest

from prism.formats import FORMATS


@pytest.mark.parametrize("format", FORMATS.values(), ids=repr)
def test_every_bit_pattern_decodes_as_in_the_gguf_package(format):
    kind = gguf.GGMLQuantizationType[format.name]
    assert (format.id, format.weights, format.size) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    raw = np.random.default_rng(0).integers(0, 256, (50, format.row_bytes(1024)), np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(format.decode(raw), gguf.dequantize(raw, kind))
