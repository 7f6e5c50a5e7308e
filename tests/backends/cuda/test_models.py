"""Whole tiny models against the reference, with all of their layers on the GPU and with some."""

from functools import partial

import numpy as np
import pytest

from prism.architectures import build_decoder
from prism.backends.reference import ReferenceProgram
from prism.gguf import read_gguf
from tests.architectures.dense import CASES, dense_model
from tests.architectures.test_hybrids import MODELS as HYBRIDS
from tests.architectures.test_lora import adapter_for
from tests.architectures.variants import VARIANTS, rotated, variant
from tests.backends.harness import error, gpu_program, span
from tests.encoder import tiny_bert
from tests.tiny import tiny_model, write_model

pytestmark = pytest.mark.usefixtures("gpu")

# Each step lists how many tokens it has of two sequences: prompts, decodes, and both at once.
STEPS = [(59, 0), (1, 0), (1, 3), (5, 1), (1, 1)]
SEED = 55
"""Of tokens that bring no two experts so near a tie that rounding could choose the other."""
HALVES_ERROR, INT8_ERROR = 1e-4, 2e-3


def rotated_llama():
    metadata, tensors = variant("llama")
    return rotated(metadata, tensors), tensors


MODELS = {
    "qwen3": partial(variant, "qwen3", **VARIANTS["yarn, partial"]),
    "qwen2, stacked": partial(variant, "qwen2", **VARIANTS["fused"]),
    "llama, narrow values": partial(variant, "llama", **VARIANTS["narrow values"], tied=True),
    "llama, rotated": rotated_llama,
    **{name: partial(dense_model, name) for name in CASES if "27B" not in name},
    **{name: make for name, make in HYBRIDS.items() if "fused" not in name},
}
SPLIT = ["qwen3", "gemma4, shared keys", "gpt2", "qwen35moe", "lfm2", "gpt-oss"]


def decoder_of(tmp_path, metadata, tensors, lora=None):
    adapter = lora and read_gguf(write_model(tmp_path / "lora.gguf", *lora))
    return build_decoder(
        read_gguf(write_model(tmp_path / "m.gguf", metadata, tensors)), 128, adapter
    )


def results(program, decoder, steps):
    """The logits of up to two tokens of each span, or an encoder's states."""
    rng, pages, lengths, found = np.random.default_rng(SEED), ([], []), np.zeros(2, int), []
    for counts in steps:
        spans = [
            span(program, *x) for x in zip(lengths.tolist(), counts, pages, strict=True) if x[1]
        ]
        ends = np.cumsum([x.count for x in spans])
        inputs = {
            decoder.tokens: rng.integers(0, 256, sum(counts)),
            decoder.positions: np.concatenate([x.start + np.arange(x.count) for x in spans]),
            decoder.output_rows: np.unique([np.maximum(ends - 2, 0), ends - 1]),
        }
        inputs.pop(None, None)
        found.append(program.run(spans, inputs)[0].copy())
        lengths += counts
    return found


def assert_close(decoder, limit, steps=STEPS, **options):
    expected = results(ReferenceProgram(decoder.graph), decoder, steps)
    with gpu_program(*decoder.graph.outputs, context=decoder.context, **options) as program:
        assert max(map(error, results(program, decoder, steps), expected)) < limit


@pytest.mark.parametrize("name", MODELS)
def test_every_family(tmp_path, name):
    assert_close(decoder_of(tmp_path, *MODELS[name]()), HALVES_ERROR)


@pytest.mark.parametrize("name", SPLIT)
def test_the_last_layer_alone(tmp_path, name):
    assert_close(decoder_of(tmp_path, *MODELS[name]()), HALVES_ERROR, gpu_layers=1)


@pytest.mark.parametrize("gpu_layers", [1, "all"])
@pytest.mark.parametrize("name", ["gemma4, experts", "granitemoe", "lfm2moe"])
def test_experts_on_the_cpu(tmp_path, name, gpu_layers):
    decoder = decoder_of(tmp_path, *MODELS[name]())
    assert_close(decoder, HALVES_ERROR, gpu_layers=gpu_layers, cpu_moe=True)


@pytest.mark.parametrize("gpu_layers", [1, "all"])
def test_a_mix_of_quantised_types(tmp_path, gpu_layers):
    def type(name):
        return "Q6_K" if name.endswith(("attn_v", "ffn_down", "embd")) else "Q4_K"

    model = tiny_model(type=type, width=256, feed_forward=256, tied=True)
    assert_close(decoder_of(tmp_path, *model), INT8_ERROR, gpu_layers=gpu_layers)


def test_halves_take_shorts_on_the_cpu_and_floats_on_the_gpu(tmp_path):
    decoder = decoder_of(tmp_path, *tiny_model(type="F16", tied=True))
    assert_close(decoder, HALVES_ERROR, gpu_layers=1)


def test_an_adapter(tmp_path):
    metadata, tensors = dense_model("llama, experts")
    decoder = decoder_of(tmp_path, metadata, tensors, adapter_for(metadata, tensors)[:2])
    assert_close(decoder, HALVES_ERROR, gpu_layers=1, cpu_moe=True)
    assert_close(decoder, HALVES_ERROR)


@pytest.mark.parametrize("gpu_layers", [1, "all"])
@pytest.mark.parametrize("lengths", [(7, 2), (50, 35)])
def test_an_encoder(tmp_path, lengths, gpu_layers):
    assert_close(decoder_of(tmp_path, *tiny_bert()), HALVES_ERROR, [lengths], gpu_layers=gpu_layers)
