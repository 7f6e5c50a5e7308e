"""Each family against a float64 forward pass that shares no code with prism."""

import numpy as np
import pytest

import prism
from tests.architectures.variants import VARIANTS, variant
from tests.tiny import tiny_model, write_model

TOKENS = np.random.default_rng(0).integers(0, 320, 70)


def turns(setting, tensors, width, context):
    """Complex [tokens, 1, pairs]: what rope multiplies each pair by."""
    base, stretch = setting("rope.freq_base", 1e4), setting("rope.scaling.factor", 1)
    original = setting("rope.scaling.original_context_length")
    pair, magnitude = np.arange(width // 2), setting("rope.scaling.attn_factor", 1)
    theta = base ** (-2 * pair / width) / tensors.get("rope_freqs.weight", 1)
    match setting("rope.scaling.type"):
        case "linear":
            theta /= stretch
        case "longrope":
            theta /= tensors[f"rope_factors_{'long' if context > original else 'short'}.weight"]
        case "yarn":
            # The pairs whose wavelength 2 pi / theta fits 32 times, and once, in the old context.
            wavelengths = original / np.array([32, 1])
            fast, slow = width / 2 * np.emath.logn(base, wavelengths / (2 * np.pi))
            theta *= np.interp(pair, [np.floor(fast), np.ceil(slow)], [1, 1 / stretch])
            magnitude *= 0.1 * np.log(stretch) + 1
    return magnitude * np.exp(1j * np.arange(len(TOKENS))[:, None, None] * theta)


def forward(metadata, tensors, context):
    family, count = metadata["general.architecture"], len(TOKENS)
    tensors = {"output.weight": tensors["token_embd.weight"], **tensors}

    def setting(name, default=None):
        return metadata.get(f"{family}.{name}", default)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        product = x @ tensors[f"{name}.weight"].T
        return product * tensors.get(f"{name}.scale", 1) + tensors.get(f"{name}.bias", 0)

    def rope(x):
        width = setting("rope.dimension_count", x.shape[-1])
        pairs = np.arange(width)
        real, imaginary = pairs.reshape(-1, 2).T if family == "llama" else pairs.reshape(2, -1)
        turned = (x[..., real] + 1j * x[..., imaginary]) * turns(setting, tensors, width, context)
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    heads = setting("attention.head_count")
    kv_heads = setting("attention.head_count_kv", heads)
    x = tensors["token_embd.weight"][TOKENS].astype(np.float64)
    for block in ("blk.0.", "blk.1."):
        h = norm(x, block + "attn_norm")
        if block + "attn_qkv.weight" in tensors:
            q, k, v = np.split(linear(h, block + "attn_qkv"), [64, 96], axis=1)
        else:
            q, k, v = (linear(h, f"{block}attn_{name}") for name in "qkv")
        q = q.reshape(count, heads, -1)
        k, v = (y.reshape(count, kv_heads, -1).repeat(heads // kv_heads, axis=1) for y in (k, v))
        if family == "qwen3":
            q, k = norm(q, block + "attn_q_norm"), norm(k, block + "attn_k_norm")
        weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", rope(q), rope(k)) / q.shape[-1] ** 0.5))
        mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(count, -1), block + "attn_output")

        h = norm(x, block + "ffn_norm")
        gate, up = linear(h, block + "ffn_gate"), linear(h, block + "ffn_up")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, block + "ffn_down")
    return linear(norm(x, "output_norm"), "output")


def error(path, metadata, tensors, floats, context=1024):
    with prism.load(write_model(path / "m.gguf", metadata, tensors), context=context) as model:
        logits, expected = model.logits(TOKENS), forward(metadata, floats, context)
    return np.sum((logits - expected) ** 2) / np.sum(expected**2)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits(tmp_path, family, name):
    metadata, tensors = variant(family, **VARIANTS[name])
    assert error(tmp_path, metadata, tensors, tensors) < 1e-6


@pytest.mark.parametrize("context", [256, 257])
def test_long_factors_follow_the_context_and_not_the_position(tmp_path, context):
    metadata, tensors = variant("llama", **VARIANTS["longrope"])
    assert error(tmp_path, metadata, tensors, tensors, context) < 1e-6


def test_each_tensor_has_its_own_type_whatever_the_file_says(tmp_path):
    metadata, tensors = tiny_model(type=lambda name: "Q8_0" if "ffn" in name else "F32")
    floats = {name: x[0].decode(x[1]) if type(x) is tuple else x for name, x in tensors.items()}
    assert error(tmp_path, metadata | {"general.file_type": 15}, tensors, floats) < 1e-3
