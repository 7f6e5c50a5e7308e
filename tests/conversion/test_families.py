"""The families whose layout is not Llama's, and sentence-transformers' pooling."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from prism.conversion import convert, resolve
from prism.errors import ModelError
from prism.gguf import read_gguf
from tests.conversion.checkpoints import (
    CONFIG,
    EXTRAS,
    assert_same_weights,
    random_tensors,
    word_piece_tokenizer,
    write_checkpoint,
    write_json,
)

GEMMA = {"hidden_act": None, "query_pre_attn_scalar": 8, "sliding_window": 16}
GEMMA_NORMS = {f"{place}_feedforward_layernorm.weight": (64,) for place in ("pre", "post")}
GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 32, "n_inner": 96}
GPT2_LAYER = {
    "ln_1": (64,),
    "ln_2": (64,),
    "attn.c_attn": (192, 64),
    "attn.c_proj": (64, 64),
    "mlp.c_fc": (96, 64),
    "mlp.c_proj": (64, 96),
}
BERT_LAYER = {
    **{f"attention.self.{name}": (64, 64) for name in ("query", "key", "value")},
    "attention.output.dense": (64, 64),
    "attention.output.LayerNorm": (64,),
    "intermediate.dense": (48, 64),
    "output.dense": (64, 48),
    "output.LayerNorm": (64,),
}


def biased_tensors(tables, norm, layers, layer):
    modules = {f"{layers}.{index}.{name}": layer[name] for index in range(2) for name in layer}
    shapes = {f"{name}.weight": (rows, 64) for name, rows in tables.items()}
    for name, shape in (modules | {norm: (64,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def gemma_tensors():
    tensors = random_tensors(EXTRAS["Qwen3"] | GEMMA_NORMS, ml_dtypes.bfloat16)
    del tensors["lm_head.weight"]
    return tensors


def bert_tensors():
    rows = {"word": 264, "position": 256, "token_type": 2}
    tables = {f"embeddings.{name}_embeddings": count for name, count in rows.items()}
    return biased_tensors(tables, "embeddings.LayerNorm", "encoder.layer", BERT_LAYER)


def write_bert(folder, tensors=None, pooling=None, last_module="Normalize"):
    tensors = tensors or bert_tensors()
    write_checkpoint(folder, tensors=tensors, architectures=["BertModel"], hidden_act="gelu")
    word_piece_tokenizer().save(str(folder / "tokenizer.json"))
    if pooling is not None:
        paths = {"Transformer": "", "Pooling": "1_Pooling", last_module: f"2_{last_module}"}
        modules = [{"type": f"models.{kind}", "path": path} for kind, path in paths.items()]
        write_json(folder / "modules.json", modules)
        (folder / "1_Pooling").mkdir(exist_ok=True)
        write_json(folder / "1_Pooling" / "config.json", pooling)
    return folder


def settings(path, *keys):
    metadata = read_gguf(path).metadata
    return [
        np.array(metadata[f"{metadata['general.architecture']}.{key}"]).tolist() for key in keys
    ]


@pytest.mark.parametrize("reads_images", [False, True])
def test_gemma3_gains_are_one_more_than_stored(tmp_path, reads_images):
    tensors = gemma_tensors()
    options = {"tensors": tensors, **GEMMA}
    if reads_images:
        stored = {f"language_model.{name}": values for name, values in tensors.items()}
        options = {
            "tensors": stored | {"vision_tower.patches.weight": np.ones(4, np.float32)},
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": CONFIG | GEMMA,
        }
    path = resolve(f"{write_checkpoint(tmp_path / 'tiny', 'Gemma3', **options)}:F32")
    gains = {name: values.astype("f") + 1 for name, values in tensors.items() if "norm" in name}
    assert_same_weights(path, tensors | gains, "gemma3")


@pytest.mark.parametrize(
    "config",
    [
        {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_theta": None,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50},
                "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1000},
            },
        },
    ],
)
def test_gemma3_windows_in_old_and_new_configs(tmp_path, config):
    path = resolve(write_checkpoint(tmp_path / "tiny", "Gemma3", gemma_tensors(), **GEMMA | config))
    windows = settings(path, "attention.sliding_window", "attention.sliding_window_pattern")
    assert windows == [16, [True, False]]
    ropes = settings(path, "rope.freq_base", "rope.scaling.factor", "rope.freq_base_swa")
    assert ropes == [1000, 8, 50]


@pytest.mark.parametrize(
    "config",
    [
        {"query_pre_attn_scalar": 16},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"layer_types": ["full_attention"]},
    ],
)
def test_a_gemma3_that_gguf_cannot_describe_is_refused(tmp_path, config):
    with pytest.raises(ModelError, match=f"{next(iter(config))}.* Use a GGUF"):
        resolve(write_checkpoint(tmp_path / "tiny", "Gemma3", gemma_tensors(), **GEMMA | config))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_layers_are_transposed_and_their_masks_dropped(tmp_path, prefix):
    tensors = biased_tensors({"wte": 264, "wpe": 32}, "ln_f", "h", GPT2_LAYER)
    stored = {
        prefix + name: values.T.copy() if name.startswith("h.") else values
        for name, values in (tensors | {"h.0.attn.bias": np.tri(32, dtype="f")}).items()
    }
    folder = write_checkpoint(
        tmp_path / "tiny", "", stored, architectures=["GPT2LMHeadModel"], **GPT2
    )
    path = resolve(f"{folder}:F32")
    assert_same_weights(path, tensors, "gpt2")
    assert settings(path, "context_length", "feed_forward_length") == [32, 96]


@pytest.mark.parametrize("is_old", [False, True])
def test_bert_keeps_its_encoder(tmp_path, is_old):
    tensors = bert_tensors()
    stored = tensors | {"pooler.dense.bias": np.ones(64, "f")}
    if is_old:
        stored = {
            f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
            for name, x in stored.items()
        }
    path = convert(write_bert(tmp_path / "tiny", stored), tmp_path / "out.gguf")
    assert_same_weights(path, tensors, "bert", tolerance=0.02)
    assert settings(path, "attention.causal") == [False]
    types = {name: tensor.format.name for name, tensor in read_gguf(path).tensors.items()}
    tables = "token_embd", "position_embd", "token_types"
    assert [types[f"{name}.weight"] for name in tables] == ["Q8_0", "F32", "F32"]


def test_pooling_is_read_in_both_notations_and_a_change_is_noticed(tmp_path):
    folder = write_bert(tmp_path / "tiny", pooling={})
    for name, pooling in {
        "MEAN": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "CLS": {"pooling_mode_cls_token": True},
        "LAST": {"pooling_mode": "lasttoken"},
    }.items():
        write_json(folder / "1_Pooling" / "config.json", pooling)
        assert settings(resolve(folder), "pooling_type") == [gguf.PoolingType[name]]


def test_pooling_settings_are_downloaded_and_make_f16_the_default(tmp_path, hub):
    folder = write_bert(tmp_path / "tiny", pooling={"pooling_mode": "cls"})
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    for path in (resolve("owner/repo"), resolve(folder), convert(folder, tmp_path / "out.gguf")):
        assert settings(path, "pooling_type") == [gguf.PoolingType.CLS]
        assert read_gguf(path).tensors["token_embd.weight"].format.name == "F16"
    assert read_gguf(resolve(f"{folder}:Q8_0")).tensors["token_embd.weight"].format.name == "Q8_0"


@pytest.mark.parametrize(
    ("pooling", "last_module", "cause"),
    [
        ({"pooling_mode_max_tokens": True}, "Normalize", "max_tokens"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "Normalize", "cls"),
        ({"pooling_mode": "mean"}, "Dense", "'Dense' module"),
    ],
)
def test_an_embedding_that_would_differ_is_refused(tmp_path, pooling, last_module, cause):
    with pytest.raises(ModelError, match=f"{cause}.* Use a GGUF"):
        resolve(write_bert(tmp_path / "tiny", None, pooling, last_module))
