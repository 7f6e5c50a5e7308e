"""Each family against a float64 forward pass that shares no code with prism."""

import numpy as np
import pytest

import prism
from prism.engine.sampling import Sampler
from tests.architectures.dense import CASES, dense_model
from tests.architectures.plain import Plain
from tests.architectures.variants import VARIANTS, decoded, variant
from tests.tiny import tiny_model, write_model

TOKENS = np.random.default_rng(0).integers(0, 320, 70)


def error(path, metadata, tensors, floats, context=1024, **options):
    path = write_model(path / "m.gguf", metadata, tensors)
    with prism.load(path, context=context, **options) as model:
        logits, expected = model.logits(TOKENS), Plain(metadata, floats, context).logits(TOKENS)
    return np.sum((logits - expected) ** 2) / np.sum(expected**2)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits(tmp_path, family, name):
    metadata, tensors = variant(family, **VARIANTS[name])
    assert error(tmp_path, metadata, tensors, tensors) < 1e-6


@pytest.mark.parametrize("case", CASES)
def test_what_sets_each_family_apart(tmp_path, case):
    metadata, tensors = dense_model(case)
    assert error(tmp_path, metadata, tensors, tensors) < 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if "27B" not in case])
def test_a_token_at_a_time_gives_the_same_bits(tmp_path, monkeypatch, case):
    """The sequence is long enough for windows to leave pages behind."""
    tokens, rows = np.random.default_rng(1).integers(0, 256, 150).tolist(), []

    def follow_tokens(self, logits, history):
        rows.append(logits.copy())
        return tokens[len(history)]

    monkeypatch.setattr(Sampler, "sample", follow_tokens)
    with prism.load(write_model(tmp_path / "m.gguf", *dense_model(case))) as model:
        model.generate(tokens[:1], max_tokens=len(tokens) - 1)
        assert np.array_equal(rows, model.logits(tokens[:-1]))


@pytest.mark.parametrize("context", [256, 257])
def test_long_factors_follow_the_context_and_not_the_position(tmp_path, context):
    metadata, tensors = variant("llama", **VARIANTS["longrope"])
    assert error(tmp_path, metadata, tensors, tensors, context) < 1e-6


def test_each_tensor_has_its_own_type_whatever_the_file_says(tmp_path):
    metadata, tensors = tiny_model(type=lambda name: "Q8_0" if "ffn" in name else "F32")
    floats = decoded(tensors)
    assert error(tmp_path, metadata | {"general.file_type": 15}, tensors, floats) < 1e-3
