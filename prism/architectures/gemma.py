"""Gemma 2 and 3: a norm on each side of every branch, and a window in most or half of the layers.

The papers' norms multiply by 1 + w. Files store that sum.
"""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.rope import read_rope, read_window_rope
from prism.graph import Tensor, ops
from prism.graph.ops import Activation


def gemma2(model: Layer) -> Outputs:
    parameters = model.parameters
    parameters.require("rope.freq_base_swa", parameters.real("rope.freq_base", 10000), 0)
    rope = read_rope(parameters, model.head_width(), model.context, interleaved=False)
    scale = _attention_scale(model, layers_of_27b=46)
    softcap = parameters.real("attn_logit_softcapping", 50)
    x = scaled_embedding(model)
    for layer in model.layers():
        window = layer.window(period=2, default=4096)
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        attended = layer.attend(query, key, value, rope, scale, window, softcap)
        x = ops.add(x, layer.rms_norm(attended, "post_attention_norm"))
        x = ops.add(x, layer.rms_norm(geglu(layer, x), "post_ffw_norm"))
    return capped_outputs(model, x, default_cap=30)


def gemma3(model: Layer) -> Outputs:
    """Normalised queries and keys replace the cap on scores. Windows have a rope of their own."""
    full_rope = read_rope(model.parameters, model.head_width(), model.context, interleaved=False)
    window_rope = read_window_rope(model.parameters, model.head_width())
    scale = _attention_scale(model, layers_of_27b=62)
    x = scaled_embedding(model)
    for layer in model.layers():
        window = layer.window(period=6)
        rope = window_rope if window else full_rope
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        query, key = layer.rms_norm(query, "attn_q_norm"), layer.rms_norm(key, "attn_k_norm")
        attended = layer.attend(query, key, value, rope, scale, window)
        x = ops.add(x, layer.rms_norm(attended, "post_attention_norm"))
        x = ops.add(x, layer.rms_norm(geglu(layer, x), "post_ffw_norm"))
    return capped_outputs(model, x)


def scaled_embedding(model: Layer) -> Tensor:
    return ops.scale(model.embed(), model.width**0.5)


def geglu(layer: Layer, x: Tensor) -> Tensor:
    return layer.gated(layer.rms_norm(x, "ffn_norm"), Activation.GELU)


def capped_outputs(model: Layer, x: Tensor, default_cap: float = 0) -> Outputs:
    x = model.rms_norm(x, "output_norm")
    logits = model.logits(x)
    if cap := model.parameters.real("final_logit_softcapping", default_cap):
        logits = ops.scale(ops.activate(ops.scale(logits, 1 / cap), Activation.TANH), cap)
    return Outputs(x, logits)


def _attention_scale(model: Layer, layers_of_27b: int) -> float:
    """The 27B models have a scale of their own, and in most files only their depth tells so."""
    is_27b = model.count("block_count") == layers_of_27b
    width = model.width / model.heads if is_27b else model.head_width()
    return model.parameters.real("attention.scale", width**-0.5)
