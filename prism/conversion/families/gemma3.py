"""Gemma 3: Llama's layout with four norms in a layer, and windows in most layers."""

from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from prism.conversion.checkpoint import require, section, size, unsupported
from prism.conversion.families.llama import decoder
from prism.conversion.recipe import Recipe
from prism.gguf import Metadata

# The published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYERS_OF_27B = 62


def gemma3(config: Metadata, writer: GGUFWriter) -> Recipe:
    ropes = section(config, "rope_parameters")
    config = Metadata(
        {**_DEFAULTS, **config, "rope_parameters": {**section(ropes, "full_attention")}}
    )
    require(config, attn_logit_softcapping=None)
    recipe = decoder(config, writer, "gelu_pytorch_tanh", norms=_NORMS, head_norms=True)

    # GGUF has no key for the scale of attention. Readers infer it, as here.
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    require(config, query_pre_attn_scalar=width_per_head if is_27b else config["head_dim"])
    if cap := config.real("final_logit_softcapping", 0.0):
        writer.add_final_logit_softcapping(cap)
    _write_windows(config, section(ropes, "sliding_attention"), writer)

    rules = [
        replace(rule, transform=_add_one) if rule.target.endswith("_norm") else rule
        for rule in recipe.rules
    ]
    return replace(recipe, rules=rules)


def text_part(config: Metadata, writer: GGUFWriter) -> Recipe:
    """The language model of a checkpoint that also reads images."""
    recipe = gemma3(section(config, "text_config"), writer)
    return replace(recipe, ignored=(*recipe.ignored, "vision_tower.*", "multi_modal_projector.*"))


def _write_windows(config: Metadata, rope: Metadata, writer: GGUFWriter) -> None:
    layers, period = config["num_hidden_layers"], size(config, "sliding_window_pattern")
    windowed = [(layer + 1) % period != 0 for layer in range(layers)]
    if kinds := config.texts("layer_types", []):
        if len(kinds) != layers or set(kinds) - {"sliding_attention", "full_attention"}:
            raise unsupported(f"a checkpoint of {layers} layers whose 'layer_types' are {kinds}")
        windowed = [kind == "sliding_attention" for kind in kinds]
    require(rope, rope_type="default")
    writer.add_sliding_window(size(config, "sliding_window"))
    writer.add_sliding_window_pattern(windowed)
    writer.add_rope_freq_base_swa(rope.real("rope_theta", config.real("rope_local_base_freq")))


def _add_one(gains: NDArray[Any]) -> NDArray[Any]:
    """Checkpoints store how far each gain is from 1. The sum needs more bits than they have."""
    return gains.astype(np.float32) + 1
