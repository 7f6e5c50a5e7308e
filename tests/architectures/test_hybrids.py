"""Families with recurrences or experts, against float64 passes that share no code with prism."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import prism
from prism.architectures import build_decoder
from prism.engine.sampling import Sampler
from prism.errors import ModelError
from prism.gguf import GgufFile, Metadata, read_gguf
from tests.architectures import hybrids
from tests.architectures.straight import forward
from tests.architectures.test_rotation import unrotated
from tests.architectures.variants import LINEAR, rotated
from tests.tiny import write_model

TOKENS = np.random.default_rng(0).integers(0, 300, 70).tolist()
MODELS = {
    "qwen35": hybrids.qwen35,
    "qwen35 fused": partial(hybrids.qwen35, fused=True, tied=True, interval=4, head_width=32),
    "qwen35moe": partial(hybrids.qwen35, experts=5),
    "qwen35moe fused": partial(hybrids.qwen35, experts=5, fused=True),
    "lfm2": hybrids.lfm2,
    "lfm2moe": partial(hybrids.lfm2, experts=5),
    "mamba2": hybrids.mamba2,
    "gpt-oss": hybrids.gpt_oss,
    "qwen3moe": partial(hybrids.with_experts, "qwen3moe"),
}


def floats(name, settings=None):
    """Metadata, with some settings changed, and float tensors."""
    metadata, tensors = MODELS[name]()
    family = metadata["general.architecture"]
    metadata |= {f"{family}.{key}": value for key, value in (settings or {}).items()}
    return metadata, {k: x[0].decode(x[1]) if type(x) is tuple else x for k, x in tensors.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def matches(path, file, plain=None):
    """Whether a file gives the logits of a plain model, which by default has the same contents."""
    with prism.load(write_model(path, *file)) as model:
        logits, expected = model.logits(TOKENS), forward(*(plain or file), TOKENS)
    return np.sum((logits - expected) ** 2) / np.sum(expected**2) < 1e-6


@pytest.mark.parametrize("name", MODELS)
def test_logits(path, name):
    assert matches(path, floats(name))


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
@pytest.mark.parametrize("name", MODELS)
def test_token_by_token_gives_the_bits_of_a_whole_prompt(path, monkeypatch, name, type):
    seen = []

    def follow_the_prompt(sampler, logits, history):
        seen.append(logits.copy())
        return TOKENS[len(history)]

    monkeypatch.setattr(Sampler, "sample", follow_the_prompt)
    with prism.load(write_model(path, *MODELS[name](type=type))) as model:
        model.generate(TOKENS[:1], max_tokens=len(TOKENS) - 1, ignore_eos=True, draft=0)
        assert np.array_equal(seen, model.logits(TOKENS)[:-1])


def test_a_list_of_recurrent_layers_beats_the_interval(path):
    flags = {"full_attention_interval": 3, "attention.recurrent_layers": [True, False] * 2}
    assert matches(path, floats("qwen35", flags))


def test_blocks_that_draft_tokens_are_passed_over(path):
    metadata, tensors = floats("qwen35", {"block_count": 5, "nextn_predict_layers": 1})
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128))
    assert matches(path, (metadata, tensors), floats("qwen35"))


def test_lfm2_may_have_a_window(path):
    assert matches(path, floats("lfm2", {"attention.sliding_window": 20}))


def test_a_matrix_of_one_row_may_be_stored_as_either(path):
    metadata, tensors = floats("qwen35moe")
    gates = {name: x[np.newaxis] for name, x in tensors.items() if "inp_shexp" in name}
    assert matches(path, (metadata, tensors | gates), (metadata, tensors))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen35moe fused", "qwen3moe"])
def test_rotated_weights(path, name, grouped):
    metadata, tensors = floats(name)
    kinds = [*LINEAR, "attn_qkv", "attn_gate", "ssm_out", "output"]
    kinds += [kind + end for kind in (*LINEAR, "ffn_gate_up") for end in ("_exps", "_shexp")]
    metadata = rotated(metadata, tensors, kinds, gdn_v_grouped=grouped)
    plain = unrotated(metadata, tensors)
    for key in [key for key in plain if grouped and "ssm_out" in key]:
        # The stored columns hold the three value heads of each of the two keys together.
        plain[key] = plain[key].reshape(64, 2, 3, -1).swapaxes(1, 2).reshape(64, -1)
    assert matches(path, (metadata, tensors), (metadata, plain))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen35", {"rope.dimension_sections": [2, 0, 0, 0]}, "dimension_sections"),
        ("qwen35", {"ssm.group_count": 4}, "6 heads in 4 groups"),
        ("qwen35", {"ssm.conv_kernel": 3}, "ssm_conv1d.weight' has shape"),
        ("qwen35", {"full_attention_interval": 4}, "lacks the tensor 'blk.1.attn_qkv"),
        ("mamba2", {"ssm.time_step_rank": 6}, "cannot be split"),
        ("gpt-oss", {"rope.freq_base_swa": 500.0}, "freq_base_swa"),
        ("lfm2moe", {"expert_gating_func": 1}, "expert_gating_func"),
        ("qwen3moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("qwen3moe", {"expert_used_count": 6}, "6 of 5 experts"),
        ("qwen3moe", {"expert_group_count": 2}, "in groups"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(path, name, settings, message):
    with pytest.raises(ModelError, match=message):
        prism.load(write_model(path, *floats(name, settings)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["qwen35moe", "lfm2moe", "mamba2", "gpt-oss"])
def test_any_absurd_setting_gives_a_refusal_or_a_graph(path, name):
    file = read_gguf(write_model(path, *MODELS[name]()))
    for key in [key for key in file.metadata if key.startswith(name)]:
        for value in [0, 1, -1, 2**64 - 1, 0.5, True, "4", np.ones(0, int), np.arange(-1, 3)]:
            damaged = Metadata({**file.metadata, key: value})
            with suppress(ModelError):
                build_decoder(GgufFile(file.path, 0, damaged, file.tensors))
