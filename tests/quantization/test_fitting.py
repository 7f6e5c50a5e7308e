"""Whole models, judged by their logits on tokens that calibration never saw."""

from functools import partial

import numpy as np
import pytest

import prism
from prism.gguf import read_gguf
from tests.architectures import hybrids
from tests.architectures.dense import dense_model
from tests.architectures.variants import decoded, rotated, variant
from tests.encoder import tiny_bert
from tests.tiny import write_model

TOKENS = np.random.default_rng(0).integers(0, 256, 120)
FAMILIES = {
    "llama": partial(variant, "llama"),
    "tied": partial(variant, "qwen3", tied=True),
    "stacked, with biases": partial(variant, "qwen2", extras=["bias"], fused=True),
    "scales": partial(variant, "llama", extras=["bias", "scale"]),
    "rotated": lambda: (rotated(*(model := variant("llama", tied=True))), model[1]),
    **{
        case: partial(dense_model, case)
        for case in ("gemma2", "gemma4, shared keys", "gemma4, experts", "granitemoe", "gpt2")
    },
    "qwen35moe": partial(hybrids.qwen35, experts=5, fused=True),
    "lfm2": hybrids.lfm2,
    "mamba2": hybrids.mamba2,
    "gpt-oss": hybrids.gpt_oss,
}


def log_probabilities(path):
    with prism.load(path) as model:
        logits = model.logits(TOKENS).astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def divergence(source, type, **options):
    """The median, since a token now and then goes to another expert."""
    out = prism.quantize(source, source.with_name("out.gguf"), type, **options)
    p, q = log_probabilities(source), log_probabilities(out)
    return np.median(np.sum(np.exp(p) * (p - q), axis=1))


def uneven(metadata, tensors):
    """Real models have channels of very different sizes. Random ones do not."""
    rng, tensors = np.random.default_rng(0), decoded(tensors)
    for name in tensors:
        if name.endswith(("attn_norm.weight", "ffn_norm.weight", "output_norm.weight")):
            tensors[name] = tensors[name] * rng.choice([0.2, 0.2, 0.2, 2], tensors[name].shape)
    return metadata, tensors


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(map(chr, np.random.default_rng(1).integers(32, 256, 1500))), "utf-8")
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_ends_closer_than_by_rounding(tmp_path, text, family):
    source = write_model(tmp_path / "m.gguf", *uneven(*FAMILIES[family]()))
    rounded = divergence(source, "Q4_0", method="rtn")
    assert divergence(source, "Q4_0", calibration=text) < 0.9 * rounded
    # Here any mistake in folding a scale would stand far above the noise.
    assert divergence(source, "Q8_0", calibration=text) < rounded / 30


def test_the_model_s_own_text_serves_too(tmp_path):
    source = write_model(tmp_path / "m.gguf", *uneven(*variant("llama")))
    assert divergence(source, "Q4_0", tokens=2048) < 0.8 * divergence(source, "Q4_0", method="rtn")


def test_awq_helps_where_large_weights_meet_small_inputs(tmp_path, text):
    metadata, tensors = variant("llama")
    sizes = np.random.default_rng(0).choice([1, 1, 1, 16], 64)
    for block in ("blk.0.", "blk.1."):
        for norm, readers in {"attn": ("q", "k", "v"), "ffn": ("gate", "up")}.items():
            tensors[f"{block}{norm}_norm.weight"] /= sizes
            for reader in readers:
                tensors[f"{block}{norm}_{reader}.weight"] *= sizes
    source = write_model(tmp_path / "m.gguf", metadata, tensors)
    without = divergence(source, "Q4_0", calibration=text, awq=False)
    gains = (read_gguf(x).tensors["blk.0.ffn_norm.weight"] for x in tmp_path.glob("*.gguf"))
    np.testing.assert_array_equal(*(x.data for x in gains))
    assert divergence(source, "Q4_0", calibration=text) < without / 2


def test_a_tied_head_with_massive_inputs_that_only_shift_the_logits(tmp_path, text):
    """As in GPT-2. Unless they shrink, they take all the range of the head's 8-bit inputs."""
    metadata, tensors = dense_model("gpt2")
    tensors.pop("output.weight", None)
    table = tensors["token_embd.weight"]
    table[:, [3, 40]] = 0.2 + table[:, [3, 40]] / 1000
    tensors["output_norm.weight"][[3, 40]] = 200
    source = write_model(tmp_path / "m.gguf", metadata, tensors)
    without = divergence(source, "Q8_0", calibration=text, awq=False)
    assert divergence(source, "Q8_0", calibration=text) < without / 10


def test_an_expert_that_saw_no_tokens_is_rounded(tmp_path, text):
    metadata, tensors = hybrids.gpt_oss()
    tensors["blk.0.ffn_gate_inp.bias"][0] = -100
    source, name = write_model(tmp_path / "m.gguf", metadata, tensors), "blk.0.ffn_up_exps.weight"
    fitted, rounded = (
        read_gguf(prism.quantize(source, tmp_path / out, "Q4_0", **options)).tensors[name].data
        for out, options in {"a": {"calibration": text}, "b": {"method": "rtn"}}.items()
    )
    assert [np.array_equal(a, b) for a, b in zip(fitted[:2], rounded, strict=False)] == [1, 0]


def test_an_encoder_needs_no_text(tmp_path):
    source = write_model(tmp_path / "m.gguf", *tiny_bert())

    def embeddings(path):
        with prism.load(path) as model:
            return model.embed(TOKENS, pooling="none")

    fitted, rounded = (
        embeddings(prism.quantize(source, tmp_path / method, "Q4_0", method=method, tokens=4096))
        for method in ("gptq", "rtn")
    )
    exact = embeddings(source)
    assert np.sum((fitted - exact) ** 2) < np.sum((rounded - exact) ** 2)
