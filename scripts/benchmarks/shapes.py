"""Files with the shapes of well-known models and random weights. Speed ignores the values."""

from functools import partial
from pathlib import Path

import numpy as np

import prism
from prism.formats import FORMATS
from tests.architectures.hybrids import Draft, qwen35, with_experts
from tests.tiny import tiny_model, write_model

FOLDER = Path(__file__).parents[2] / "models"


def _gemma3(**size):
    model = Draft("gemma3", **size)
    model.set({"attention.sliding_window": 512, "rope.freq_base": 1e6})
    norms = dict.fromkeys(["post_attention_norm", "post_ffw_norm"], model.width)
    model.add_gains(model.layers, norms)
    return model.finish()


_llama, _qwen2, _qwen3 = (partial(tiny_model, name) for name in ("llama", "qwen2", "qwen3"))
_qwen35 = partial(qwen35, key_heads=16, state=128, interval=4)
_granite = partial(
    with_experts,
    "granitemoe",
    "llama",
    experts=32,
    used=8,
    settings={
        "embedding_scale": 12.0,
        # Not 0.22: random blocks share a bias, which would send all tokens to the same experts.
        "residual_scale": 0.01,
        "attention.scale": 1 / 64,
        "logit_scale": 6.0,
    },
)

_FIELDS = "layers width feed_forward heads kv_heads head_width vocabulary tied"
SHAPES = {
    name: partial(make, **dict(zip(_FIELDS.split(), values, strict=True)))
    for name, (make, *values) in {
        "Gemma-3-270M": (_gemma3, 18, 640, 2048, 4, 1, 256, 262144, True),
        "SmolLM2-360M": (_llama, 32, 960, 2560, 15, 5, 64, 49152, True),
        "Qwen2.5-0.5B": (_qwen2, 24, 896, 4864, 14, 2, 64, 151936, True),
        "Qwen3-0.6B": (_qwen3, 28, 1024, 3072, 16, 8, 128, 151936, True),
        "Qwen3.5-0.8B": (partial(_qwen35, 16, fused=True), 24, 1024, 3584, 8, 2, 256, 248320, True),
        "Granite-1B-A400M": (_granite, 24, 1024, 512, 16, 8, 64, 49155, True),
        "Llama-1B": (_llama, 16, 2048, 8192, 32, 8, 64, 128256, True),
        "Qwen3-1.7B": (_qwen3, 28, 2048, 6144, 16, 8, 128, 151936, True),
        "Llama-3B": (_llama, 28, 3072, 8192, 24, 8, 128, 128256, True),
        "Llama-8B": (_llama, 32, 4096, 14336, 32, 8, 128, 128256, False),
        "Bonsai-27B": (partial(_qwen35, 48), 64, 5120, 17408, 24, 4, 256, 248320, False),
    }.items()
}

_VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate")
_HEADS = {"Q4_K_M": "Q6_K", "Q4_0": "Q6_K", "IQ4_XS": "Q6_K", "IQ2_XS": "Q5_K"}
_FALLBACKS = {"Q2_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= {"IQ2_XS": "IQ4_NL", "IQ4_XS": "IQ4_NL"}


def tensor_type(mix, size, name):
    """What llama-quantize gives a tensor, for the mixes in `_HEADS`. Any other is a pure type."""
    if name == "output" or (name == "token_embd" and size["tied"]):
        type, width = _HEADS.get(mix, mix), size["width"]
    elif name == "token_embd":
        type, width = {"Q4_K_M": "Q4_K", "IQ2_XS": "Q2_K"}.get(mix, mix), size["width"]
    else:
        _, layer, kind = name.removesuffix("_exps").split(".")
        type = _layer_type(mix, kind, int(layer), size["layers"])
        widths = {
            "attn_output": size["heads"] * size["head_width"],
            "ffn_down": size["feed_forward"],
        }
        width = widths.get(kind, size["width"])
    return _FALLBACKS.get(type, type) if width % FORMATS[type].weights else type


def _layer_type(mix, kind, layer, layers):
    eighth = layers // 8
    if mix == "Q4_K_M":
        favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        return "Q6_K" if favoured and kind in (*_VALUES, "ffn_down") else "Q4_K"
    if kind in _VALUES:
        return {"IQ4_XS": "Q5_K", "IQ2_XS": "Q4_K"}.get(mix, mix)
    return "Q2_K" if mix == "IQ2_XS" and kind == "ffn_down" and layer < eighth else mix


def model_file(model, vocabulary=None):
    """A path as it is, or the file for "SHAPE:TYPE", made on first use.

    It works on token ids alone, unless it takes the tokenizer of a `vocabulary` file.
    """
    shape, _, mix = model.rpartition(":")
    if shape not in SHAPES:
        return Path(model)
    path = FOLDER / f"random-{shape}-{mix}{f'-{vocabulary.stem}' if vocabulary else ''}.gguf"
    if not path.exists():
        make = SHAPES[shape]
        metadata, tensors = make(type=partial(tensor_type, mix, make.keywords), context=32768)
        for key, value in prism.inspect(vocabulary).metadata.items() if vocabulary else ():
            if key.startswith("tokenizer."):
                is_list = isinstance(value, tuple | np.ndarray)
                metadata[key] = np.array(value, object).tolist() if is_list else value
        write_model(path.with_suffix(".partial"), metadata, tensors).replace(path)
    return path
