import math
from contextlib import suppress

import numpy as np
import pytest

from prism.architectures import build_decoder
from prism.errors import ModelError
from prism.gguf import GgufFile, Metadata, read_gguf
from tests.architectures.dense import CASES, dense_model
from tests.architectures.variants import LONGROPE, YARN, variant
from tests.tiny import tiny_model, write_model


@pytest.fixture
def build(tmp_path):
    return lambda *model: build_decoder(read_gguf(write_model(tmp_path / "m.gguf", *model)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_count": 4_000_000_000}, "lacks the tensor 'blk.2"),
        ({"block_count": 1}, "does not apply the tensor 'blk.1"),
        ({"block_count": None}, "block_count"),
        ({"embedding_length": 128}, "token_embd.weight' has shape"),
        ({"attention.head_count": [4, 0]}, "head_count is 0"),
        ({"attention.head_count_kv": [2, 1]}, "blk.1.attn_k.weight' has shape"),
        ({"feed_forward_length": [96]}, "none for layer 1"),
        ({"attention.head_count_kv": 3}, "cannot share"),
        ({"attention.key_length": 1 << 30}, "limit"),
        ({"attention.causal": False}, "not causal"),
        ({"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ({"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ({"expert_count": 8}, "lacks the tensor 'blk.0.ffn_gate_inp"),
        ({"rope.dimension_count": 7}, "cannot turn"),
        ({"rope.dimension_count": 18}, "cannot turn"),
        ({"rope.scaling.type": "spiral"}, "spiral"),
        ({**YARN, "rope.scaling.yarn_attn_factor": 0.1}, "yarn_attn_factor"),
        (LONGROPE, "rope_factors"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(build, settings, message):
    with pytest.raises(ModelError, match=message):
        build(*variant("llama", settings))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.attn_sinks.weight", np.ones(4), "attn_sinks"),
        ("blk.0.attn_norm.bias", np.ones(64), "attn_norm.bias"),
        ("blk.0.attn_qkv.weight", np.ones((128, 64)), "does not apply"),
        ("blk.0.attn_q.bias", np.ones(63), "has shape"),
        ("token_embd.weight", np.ones((0, 64)), "has shape"),
        ("token_embd.weight", np.ones(64), "has shape"),
        ("rope_freqs.weight", np.zeros(8), "not finite"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(build, name, values, message):
    metadata, tensors = tiny_model()
    with pytest.raises(ModelError, match=message):
        build(metadata, tensors | {name: values})


@pytest.mark.parametrize(
    ("changes", "has_tensors", "message"),
    [
        ({"general.architecture": "clip"}, True, "mmproj"),
        ({"general.architecture": "novel"}, True, "'novel' is not supported"),
        ({"general.type": "adapter"}, True, "LoRA"),
        ({"prism.hadamard": 1}, True, "prism.hadamard"),
        ({}, False, "only a vocabulary"),
    ],
)
def test_other_kinds_of_file_are_told_apart(build, changes, has_tensors, message):
    metadata, tensors = tiny_model()
    with pytest.raises(ModelError, match=message):
        build(metadata | changes, tensors if has_tensors else {})


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("gemma2", {"rope.freq_base_swa": 500.0}, "freq_base_swa"),
        ("gemma3", {"attention.sliding_window_pattern": [True]}, "none for layer 1"),
        ("gemma3", {"attention.sliding_window_pattern": -1}, "pattern is -1"),
        ("gemma3", {"attention.sliding_window": -8}, "window is -8"),
        ("gemma4, shared keys", {"attention.shared_kv_layers": 5}, "layer 1 no keys"),
        ("gemma4, shared keys", {"attention.shared_kv_layers": 0}, "lacks .*blk.5.attn_k"),
        ("mistral3", {"rope.dimension_count": 8}, "dimension_count"),
        ("gpt2", {"context_length": 1025}, "1024 positions, too few for a context of 1025"),
    ],
)
def test_a_setting_that_a_family_cannot_apply_is_named(build, case, settings, message):
    with pytest.raises(ModelError, match=message):
        build(*dense_model(case, **settings))


def test_an_array_that_is_the_same_for_every_layer_is_a_number(build):
    assert build(*variant("llama", {"attention.head_count_kv": [2, 2]})).context == 1024


def test_tensors_that_do_not_reach_the_logits_are_passed_over(build):
    metadata, tensors = tiny_model("qwen3")
    spare = {"cls.output.weight": np.ones((2, 64)), "blk.0.attn_q.input_scale": np.ones(1)}
    spare["cls.output.bias"] = np.ones(2)
    assert build(metadata, tensors | spare).vocabulary == 320


def test_leading_axes_of_size_one_do_not_count(build):
    metadata, tensors = variant("llama")
    names = "output_norm.weight", "blk.0.attn_q.weight"
    leaves = build(metadata, tensors | {name: tensors[name][None] for name in names}).graph.leaves
    assert {x.shape for x in leaves if x.name in names} == {(64,), (64, 64)}


def test_a_tied_head_is_the_embedding_itself_in_its_own_type(build):
    leaves = build(*tiny_model(type="Q8_0", tied=True)).graph.leaves
    assert [x.type.name for x in leaves if x.shape == (320, 64)] == ["Q8_0"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case", ["qwen3", "gemma2", "gemma4, shared keys", "mistral3", "granitemoe", "gpt2"]
)
def test_any_absurd_setting_gives_a_refusal_or_a_graph(tmp_path, case):
    rope = ["freq_base", "dimension_count", "scale_linear", "scaling.attn_factor"]
    rope += ["scaling.yarn_beta_fast", "scaling.yarn_beta_slow"]
    metadata, tensors = dense_model(case) if case in CASES else variant(case, YARN)
    family = metadata["general.architecture"]
    file = read_gguf(write_model(tmp_path / "m.gguf", metadata, tensors))
    keys = [key for key in metadata if family in key] + [f"{family}.rope.{name}" for name in rope]
    numbers = [0, 1, -1, 2**64 - 1, 1 + 2**-52, 5e-324, 1e308, math.inf, math.nan]
    for key in keys:
        for value in [*numbers, True, "4", ["4"], np.ones(0, int), np.ones(2)]:
            damaged = GgufFile(file.path, 0, Metadata(metadata | {key: value}), file.tensors)
            with suppress(ModelError):
                assert build_decoder(damaged).context <= 1 << 24
