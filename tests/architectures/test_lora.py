"""An adapter must act as the plain model whose weights have it added in."""

import numpy as np
import pytest

import prism
from prism.errors import ModelError
from tests.architectures.dense import dense_model
from tests.architectures.test_forward import error
from tests.architectures.test_rotation import unrotated
from tests.architectures.variants import decoded, rotated, variant
from tests.tiny import tiny_model, write_model

RANK = 6
QUERY = "blk.0.attn_q.weight"


def adapter_for(metadata, tensors, factor=1.0):
    """An adapter for every matrix that can have one, and the weights with it added in."""
    rng, pairs, merged = np.random.default_rng(4), {}, dict(tensors)
    idle = ("position_embd.weight", "" if "output.weight" in tensors else "token_embd.weight")
    for name, weight in tensors.items():
        if weight.ndim >= 2 and name.endswith(".weight") and name not in idle:
            *experts, rows, width = weight.shape
            a, b = (rng.normal(0, 0.1, (*experts, size, RANK)) for size in (rows, width))
            change = factor * a @ b.swapaxes(-1, -2)
            if experts and (scale := name.replace(".weight", ".scale")) in tensors:
                change /= tensors[scale][:, None, None]  # It does not reach the adapter.
            merged[name] = weight + change
            pairs[f"{name}.lora_a"], pairs[f"{name}.lora_b"] = (
                (a, b) if "token_embd" in name else (b.swapaxes(-1, -2), a)
            )
    kind = {"general.type": "adapter", "adapter.type": "lora"}
    return {"general.architecture": metadata["general.architecture"], **kind}, pairs, merged


@pytest.mark.parametrize(
    ("alpha", "scale", "factor"), [(None, 1, 1), (0.0, 0.5, 0.5), (12.0, -0.5, -1), (3.0, 0, 0)]
)
def test_alpha_over_the_rank_and_the_scale_multiply_it(tmp_path, alpha, scale, factor):
    metadata, tensors = variant("llama", extras=["bias"])
    keys, pairs, merged = adapter_for(metadata, tensors, factor)
    keys |= {} if alpha is None else {"adapter.lora.alpha": alpha}
    lora = write_model(tmp_path / "a.gguf", keys, pairs)
    assert error(tmp_path, metadata, tensors, merged, lora=lora, lora_scale=scale) < 1e-6


@pytest.mark.parametrize(
    "case", ["phi3", "gpt2", "gemma4, shared keys", "llama, experts", "gemma4, experts"]
)
def test_stacked_weights_experts_and_other_tables(tmp_path, case):
    metadata, tensors = dense_model(case)
    keys, pairs, merged = adapter_for(metadata, tensors)
    lora = write_model(tmp_path / "a.gguf", keys, pairs)
    assert error(tmp_path, metadata, tensors, merged, lora=lora) < 1e-5


def test_quantised_weights(tmp_path):
    metadata, tensors = tiny_model(type="Q4_0")
    keys, pairs, merged = adapter_for(metadata, decoded(tensors))
    lora = write_model(tmp_path / "a.gguf", keys, pairs)
    assert error(tmp_path, metadata, tensors, merged, lora=lora) < 1e-3
    assert error(tmp_path, metadata, tensors, merged) > 0.01, "ignoring the adapter would pass"


def test_it_is_in_the_plain_basis_beside_rotated_weights(tmp_path):
    metadata, tensors = variant("llama")
    metadata = rotated(metadata, tensors)
    keys, pairs, merged = adapter_for(metadata, unrotated(metadata, tensors))
    lora = write_model(tmp_path / "a.gguf", keys, pairs)
    assert error(tmp_path, metadata, tensors, merged, lora=lora) < 1e-6


def pair(name, a, b):
    return {f"{name}.lora_a": np.ones(a), f"{name}.lora_b": np.ones(b)}


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "qwen3"}, {}, "is 'qwen3', not 'llama'"),
        ({"general.type": "model"}, {}, "not a LoRA adapter"),
        ({"adapter.type": "control"}, {}, "adapter.type is 'control'"),
        ({"adapter.alora.invocation_tokens": [1, 2]}, {}, "alora"),
        ({"adapter.lora.alpha": np.inf}, {}, "alpha"),
        ({"adapter.lora.alpha": 1e38}, {}, "alpha"),
        ({}, {}, "no tensors"),
        ({}, {"output_norm.weight": np.ones(64)}, "output_norm"),
        ({}, {f"{QUERY}.lora_a": np.ones((2, 64))}, "lacks the tensor .*lora_b"),
        ({}, {f"{QUERY}.lora_b": np.ones((64, 2))}, "does not apply .*lora_b"),
        ({}, pair(QUERY, (2, 32), (64, 2)), "lora_a' has shape"),
        ({}, pair(QUERY, (3, 64), (64, 2)), "lora_a' has shape"),
        ({}, pair(QUERY, (2, 64), (32, 2)), "lora_b' has shape"),
        ({}, pair("blk.2.attn_q.weight", (2, 64), (64, 2)), "does not apply .*blk.2"),
        ({}, pair("output.weight", (2, 64), (320, 2)), "does not apply .*'output.weight"),
        ({}, pair("token_embd.weight", (320, 2), (64, 2)), "also its head"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, keys, tensors, message):
    metadata, base = variant("llama", tied=True)
    lora = write_model(tmp_path / "a.gguf", adapter_for(metadata, base)[0] | keys, tensors)
    with pytest.raises(ModelError, match=message):
        prism.load(write_model(tmp_path / "m.gguf", metadata, base), lora=lora)
