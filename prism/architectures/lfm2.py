"""LFM2, dense or with experts: gated short convolutions, and attention in a few layers."""

from prism.architectures import recurrent
from prism.architectures.blocks import Layer, Outputs
from prism.architectures.experts import sigmoid_experts
from prism.architectures.rope import read_rope
from prism.graph import Tensor, ops


def lfm2(model: Layer) -> Outputs:
    parameters = model.parameters
    rope = read_rope(parameters, model.head_width(), model.context, interleaved=False)
    has_experts = parameters.whole("expert_count")
    x = model.embed()
    for layer in model.layers():
        normed = layer.rms_norm(x, "attn_norm")
        attends = parameters.whole("attention.head_count_kv", layer.index)
        x = ops.add(x, _attention(layer, normed, rope) if attends else _convolution(layer, normed))
        normed = layer.rms_norm(x, "ffn_norm")
        routes = has_experts and layer.index >= parameters.whole("leading_dense_block_count")
        x = ops.add(x, sigmoid_experts(layer, normed, eps=1e-6) if routes else layer.gated(normed))
    x = model.rms_norm(x, "token_embd_norm")  # Despite its name, this is the last norm.
    return Outputs(x, model.logits(x))


def _convolution(layer: Layer, x: Tensor) -> Tensor:
    before, after, value = recurrent.project(layer, x, "shortconv.in_proj", *[x.width] * 3)
    length = layer.count("shortconv.l_cache")
    (y,) = recurrent.convolve(layer, "shortconv.conv", length, ops.multiply(before, value))
    return layer.linear(ops.multiply(y, after), "shortconv.out_proj", x.width)


def _attention(layer: Layer, x: Tensor, rope: ops.Rope) -> Tensor:
    query, key, value = layer.project_heads(x)
    query, key = layer.rms_norm(query, "attn_q_norm"), layer.rms_norm(key, "attn_k_norm")
    return layer.attend(query, key, value, rope, window=layer.window())
