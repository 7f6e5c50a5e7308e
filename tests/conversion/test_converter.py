"""Converted files are read back with the `gguf` package, and named by its table of tensors."""

import math

import numpy as np
import pytest

from prism.conversion import convert, converter
from prism.errors import ModelError, RequestError
from prism.gguf import read_gguf
from tests.conversion.checkpoints import (
    EXTRAS,
    assert_same_weights,
    random_tensors,
    write_checkpoint,
    write_json,
)

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def converted(tmp_path):
    def converted(type="F32", **options):
        folder = write_checkpoint(tmp_path / "tiny", **options)
        return convert(folder, tmp_path / "out.gguf", type)

    return converted


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("Llama", "llama"), ("Mistral", "llama"), ("Qwen2", "qwen2"), ("Qwen3", "qwen3")],
)
def test_each_family_keeps_its_weights_and_settings(converted, family, architecture):
    path = converted(family=family, shards=3)
    assert_same_weights(path, random_tensors(EXTRAS.get(family)), architecture)
    metadata = read_gguf(path).metadata
    assert metadata["general.architecture"] == architecture
    expected = {
        "block_count": 2,
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 48,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 8,
        "attention.value_length": 8,
        "attention.layer_norm_rms_epsilon": 0.25,
        "rope.dimension_count": 8,
        "rope.freq_base": 1000,
    }
    assert {key: metadata[f"{architecture}.{key}"] for key in expected} == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("type", "tolerance"), [("F32", 0), ("F16", 0.002), ("BF16", 0.016), ("Q8_0", 0.02)]
)
def test_each_type_in_slices(converted, monkeypatch, dtype, type, tolerance):
    monkeypatch.setattr(converter, "_SLICE_WEIGHTS", 5 * 64)
    tensors = random_tensors(dtype=dtype)
    path = converted(type.lower(), tensors=tensors)
    assert_same_weights(path, tensors, "llama", tolerance)
    types = {name: tensor.format.name for name, tensor in read_gguf(path).tensors.items()}
    assert (types["token_embd.weight"], types["output_norm.weight"]) == (type, "F32")
    assert types["blk.0.ffn_down.weight"] == ("F16" if type == "Q8_0" else type)  # 48 wide


def test_llama_biases_are_reordered_with_their_rows(converted):
    extras = EXTRAS["Qwen2"] | {"self_attn.o_proj.bias": (64,), "mlp.down_proj.bias": (64,)}
    tensors = random_tensors(extras | {"mlp.up_proj.bias": (48,), "mlp.gate_proj.bias": (48,)})
    path = converted(tensors=tensors, attention_bias=True, mlp_bias=True)
    assert_same_weights(path, tensors, "llama")


def test_tied_embeddings_and_derived_tensors_are_not_written(converted):
    tensors = random_tensors()
    del tensors["lm_head.weight"]
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    path = converted(tensors=tensors | derived, tie_word_embeddings=True)
    assert_same_weights(path, tensors, "llama")


@pytest.mark.parametrize(
    ("options", "key", "context"),
    [
        ({"family": "Mistral"}, "llama.context_length", 100),
        ({"family": "Qwen2", "use_sliding_window": True}, "qwen2.context_length", 100),
        ({"family": "Qwen2", "use_sliding_window": False}, "qwen2.context_length", 256),
    ],
)
def test_the_context_ends_where_a_window_would_begin(converted, options, key, context):
    assert read_gguf(converted(sliding_window=100, **options)).metadata[key] == context


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, (1000, "linear", 2, None)),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32}}, (1000, "yarn", 4, 256)),
        (
            {
                "rope_theta": None,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 500,
                    "factor": 4,
                    "original_max_position_embeddings": 64,
                },
            },
            (500, "yarn", 4, 64),
        ),
    ],
)
def test_rope_scaling(converted, config, expected):
    metadata = read_gguf(converted(**config)).metadata
    keys = "freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length"
    assert tuple(metadata.get(f"llama.rope.{key}") for key in keys) == expected


def test_llama3_scaling_becomes_a_divisor_for_each_frequency(converted):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    path = converted(rope_scaling=scaling | {"original_max_position_embeddings": 64})
    # The wavelengths are 6, 35, 199 and 1117, and only the second lies between 64 / 4 and 64.
    blend = (64 / (2 * math.pi * 1000**0.25) - 1) / 3
    divisors = read_gguf(path).tensors["rope_freqs.weight"].data.view(np.float32)
    np.testing.assert_allclose(divisors, [1, 1 / (blend + (1 - blend) / 8), 8, 8], rtol=1e-6)


def test_sampling_defaults(checkpoint, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 20, "top_p": None, "repetition_penalty": 1.25}
    write_json(checkpoint / "generation_config.json", defaults)
    metadata = read_gguf(convert(checkpoint, tmp_path / "out.gguf")).metadata
    found = {key.split(".")[-1]: metadata[key] for key in metadata if "sampling" in key}
    assert found == {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "Mamba"}, "'MambaForCausalLM'"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "x.Y"}}, "own model code"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' rope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 2}}, "'mscale'"),
        ({"rope_parameters": {"full_attention": {}}}, "rope settings"),
        ({"family": "Qwen2", "rope_scaling": {"type": "llama3"}}, "'llama3' rope"),
        ({"tensors": random_tensors(EXTRAS["Qwen3"])}, "k_norm.weight'"),
        ({"tensors": random_tensors(dtype=np.int8)}, "type is I8"),
    ],
)
def test_what_would_be_dropped_is_refused(converted, options, cause):
    with pytest.raises(ModelError, match=f"{cause}.* Use a GGUF"):
        converted(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks the tensor 'layers.2"),
        ({"num_attention_heads": 0}, "'num_attention_heads' cannot be 0"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers' cannot be"),
        ({"rope_theta": 0}, "must be positive"),
        ({"rope_theta": 1e300}, "does not fit in GGUF"),
        ({"hidden_size": "64"}, "'hidden_size' must be an integer"),
        ({"intermediate_size": 32}, r"shape \(48, 64\), but config.json implies \(32, 64\)"),
        ({"tensors": random_tensors() | {UP: np.full((48, 64), np.nan, "f")}}, "not all finite"),
        ({"tensors": random_tensors() | {UP: np.full((48, 64), 1e5, "f")}}, "not fit in F16"),
    ],
)
def test_a_failure_leaves_the_old_output_and_nothing_else(converted, tmp_path, options, cause):
    before = converted().read_bytes()
    with pytest.raises(ModelError, match=cause):
        converted("F16", **options)
    assert (tmp_path / "out.gguf").read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"tiny", "out.gguf"}


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(checkpoint, tmp_path, file):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:-1])
    with pytest.raises(ModelError, match=f"{file}, which may be damaged"):
        convert(checkpoint, tmp_path / "out.gguf")
    (checkpoint / file).unlink()
    with pytest.raises(ModelError, match=file):
        convert(checkpoint, tmp_path / "out.gguf")


def test_shards_must_lie_beside_their_index(tmp_path):
    folder = write_checkpoint(tmp_path / "tiny", shards=2)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {UP: "../x.safetensors"}})
    with pytest.raises(ModelError, match="must name files beside it"):
        convert(folder, tmp_path / "out.gguf")


def test_bad_requests(checkpoint, tmp_path):
    with pytest.raises(RequestError, match="part of the input"):
        convert(checkpoint, checkpoint / ".." / "tiny" / "model.safetensors")
    with pytest.raises(RequestError, match="is a folder"):
        convert(checkpoint, checkpoint)
    with pytest.raises(RequestError, match="not to 'Q4_0'"):
        convert(checkpoint, tmp_path / "out.gguf", "Q4_0")
    with pytest.raises(ModelError, match="Cannot write"):
        convert(checkpoint, tmp_path / "absent" / "out.gguf")
