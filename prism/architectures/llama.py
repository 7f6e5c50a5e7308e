"""Llama 2 and 3, Mistral, Mixtral and SmolLM. Qwen2 pairs its rope differently, and has biases."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.experts import softmax_experts
from prism.architectures.rope import read_rope
from prism.graph import Tensor, ops


def llama(model: Layer, interleaved: bool = True) -> Outputs:
    rope = read_rope(model.parameters, model.head_width(), model.context, interleaved)
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        x = ops.add(x, layer.attend(query, key, value, rope))
        x = ops.add(x, feed_forward(layer, layer.rms_norm(x, "ffn_norm")))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))


def qwen2(model: Layer) -> Outputs:
    return llama(model, interleaved=False)


def feed_forward(layer: Layer, x: Tensor) -> Tensor:
    return softmax_experts(layer, x) if layer.parameters.whole("expert_count") else layer.gated(x)
