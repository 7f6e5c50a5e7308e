"""Qwen3.5, dense or with experts: gated DeltaNet layers, with gated attention in every few."""

from prism.architectures import recurrent
from prism.architectures.blocks import Layer, Outputs
from prism.architectures.experts import softmax_experts
from prism.architectures.rope import read_rope
from prism.errors import ModelError
from prism.graph import Tensor, ops
from prism.graph.ops import Activation


def qwen35(model: Layer) -> Outputs:
    rope = _text_rope(model)
    has_experts = model.parameters.whole("expert_count")
    x = model.embed()
    for layer in model.layers():
        normed = layer.rms_norm(x, "attn_norm")
        mixed = _delta_net(layer, normed) if _recurs(layer) else _attention(layer, normed, rope)
        x = ops.add(x, mixed)
        normed = layer.rms_norm(x, "post_attention_norm")
        x = ops.add(x, _experts(layer, normed) if has_experts else layer.gated(normed))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))


def _recurs(layer: Layer) -> bool:
    parameters = layer.parameters
    if parameters.key("attention.recurrent_layers") in parameters.metadata:
        return bool(parameters.whole("attention.recurrent_layers", layer.index))
    return (layer.index + 1) % layer.count("full_attention_interval", 4) != 0


def _delta_net(layer: Layer, x: Tensor) -> Tensor:
    heads, key_heads = recurrent.state_heads(layer)
    keys, values = key_heads * layer.count("ssm.state_size"), layer.count("ssm.inner_size")
    if layer.has("attn_qkv_gate.weight"):
        *inputs, gate = recurrent.project(layer, x, "attn_qkv_gate", keys, keys, values, values)
    else:
        inputs = recurrent.project(layer, x, "attn_qkv", keys, keys, values)
        gate = layer.linear(x, "attn_gate", values)
    convolved = recurrent.convolve(layer, "ssm_conv1d", layer.count("ssm.conv_kernel"), *inputs)
    query, key, value = (
        ops.split_heads(ops.activate(part, Activation.SILU), count)
        for part, count in zip(convolved, (key_heads, key_heads, heads), strict=True)
    )
    query, key = _with_length(layer, query, query.width**-0.5), _with_length(layer, key, 1)

    beta, alpha = layer.linears(x, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    decay = ops.multiply(recurrent.step_sizes(layer, alpha), layer.vector("ssm_a", heads))
    rate = ops.activate(beta, Activation.SIGMOID)
    y = ops.recur(query, key, value, decay, rate, ops.Recur(delta=True, tiled=True))

    gate = ops.split_heads(ops.activate(gate, Activation.SILU), heads)
    y = ops.multiply(layer.rms_norm(y, "ssm_norm"), gate)
    return layer.linear(ops.merge_heads(y), "ssm_out", x.width)


def _with_length(layer: Layer, x: Tensor, length: float) -> Tensor:
    """length * x / sqrt(sum(x^2) + eps), which is an RMS norm in other units."""
    eps = layer.parameters.real("attention.layer_norm_rms_epsilon")
    return ops.scale(ops.normalise(x, ops.Norm.RMS, eps / x.width), length * x.width**-0.5)


def _attention(layer: Layer, x: Tensor, rope: ops.Rope) -> Tensor:
    heads, kv_heads, width = layer.heads, layer.kv_heads, layer.head_width()
    rows = {"attn_q": heads * 2 * width, "attn_k": kv_heads * width, "attn_v": kv_heads * width}
    flat = layer.linears(x, "attn_qkv", rows)
    both, key, value = map(ops.split_heads, flat, (heads, kv_heads, kv_heads))
    # Each head's query is followed by its gate.
    query, gate = ops.columns(both, 0, width), ops.columns(both, width, width)
    query = ops.rope(layer.rms_norm(query, "attn_q_norm"), rope)
    key = ops.rope(layer.rms_norm(key, "attn_k_norm"), rope)
    y = ops.attention(query, key, value, ops.Attention(layer.index, width**-0.5))
    y = ops.multiply(y, ops.activate(ops.merge_heads(gate), Activation.SIGMOID))
    return layer.linear(y, "attn_output", x.width)


def _experts(layer: Layer, x: Tensor) -> Tensor:
    """Every token also goes through a shared expert, as far as a gate of its own lets it."""
    rows = layer.parameters.shape(f"{layer.prefix}ffn_down_shexp.weight")[-1]
    shared = ops.split_heads(layer.gated(x, suffix="_shexp", rows=rows), 1)
    gate = ops.activate(layer.linear(x, "ffn_gate_inp_shexp", 1), Activation.SIGMOID)
    shared = ops.mix(shared, gate)
    return ops.add(softmax_experts(layer, x), shared)


def _text_rope(model: Layer) -> ops.Rope:
    """Pairs are dealt in turn to time, height and width, which in text are all the position."""
    rope = read_rope(model.parameters, model.head_width(), model.context, interleaved=False)
    name = "rope.dimension_sections"
    sections = [model.parameters.whole(name, axis) for axis in range(4)]
    if period := sum(sections):
        places = (pair % period for pair in range(len(rope.frequencies)))
        if any(place // 3 >= sections[place % 3] for place in places):
            raise ModelError(f"{model.parameters.key(name)} {sections} leaves pairs with no axis")
    return rope
