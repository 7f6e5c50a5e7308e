"""Gemma 4, text only. To Gemma 3 it adds experts, per-layer embeddings and shared keys."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.experts import choose, run_experts
from prism.architectures.gemma import capped_outputs, geglu, scaled_embedding
from prism.architectures.rope import read_rope, read_window_rope
from prism.errors import ModelError
from prism.graph import Tensor, ops
from prism.graph.ops import Activation

_SHARED = "attention.shared_kv_layers"

Stores = dict[int, tuple[int, Tensor, Tensor]]
"""By window, the last layer that had keys and values of its own, and those."""


def gemma4(model: Layer) -> Outputs:
    x = scaled_embedding(model)
    extra_width = model.parameters.whole("embedding_length_per_layer_input")
    extras = _per_layer_embeddings(model, x) if extra_width else None
    stores: Stores = {}
    for layer in model.layers():
        attended = _attend(layer, layer.rms_norm(x, "attn_norm"), stores)
        x = ops.add(x, layer.rms_norm(attended, "post_attention_norm"))

        fed = geglu(layer, x)
        if layer.has("ffn_gate_inp.weight"):
            fed = ops.add(layer.rms_norm(fed, "post_ffw_norm_1"), _experts(layer, x))
        x = ops.add(x, layer.rms_norm(fed, "post_ffw_norm"))

        if extras:
            gate = ops.activate(layer.linear(x, "inp_gate", extra_width), Activation.GELU)
            extra = ops.multiply(gate, ops.columns(extras, layer.index * extra_width, extra_width))
            x = ops.add(x, layer.rms_norm(layer.linear(extra, "proj", x.width), "post_norm"))
        if layer.has("layer_output_scale.weight"):
            x = ops.scale(x, layer.scalar("layer_output_scale.weight"))
    return capped_outputs(model, x)


def _per_layer_embeddings(model: Layer, x: Tensor) -> Tensor:
    """Each layer's side by side: part looked up, and part projected from the main embedding."""
    layers, width = model.count("block_count"), model.count("embedding_length_per_layer_input")
    looked_up = ops.scale(model.embed("per_layer_token_embd", layers * width), width**0.5)
    projected = ops.scale(model.linear(x, "per_layer_model_proj", layers * width), x.width**-0.5)
    projected = model.rms_norm(ops.split_heads(projected, layers), "per_layer_proj_norm")
    return ops.scale(ops.add(looked_up, ops.merge_heads(projected)), 2**-0.5)


def _attend(layer: Layer, x: Tensor, stores: Stores) -> Tensor:
    parameters, window = layer.parameters, layer.window(period=6)
    if window:
        width = layer.head_width("key_length_swa")
        rope = read_window_rope(parameters, width)
    else:
        width = layer.head_width()
        rope = read_rope(parameters, width, layer.context, interleaved=False)

    has_keys = layer.index < layer.count("block_count") - parameters.whole(_SHARED)
    query, *keys_and_values = _project(layer, x, width, has_keys)
    if has_keys:
        # Where values have no weight of their own, they are the keys before their gain and rope.
        key, value = keys_and_values[0], keys_and_values[-1]
        key = ops.rope(layer.rms_norm(key, "attn_k_norm"), rope)
        stores[window] = layer.index, key, layer.rms_norm(value)
    else:
        parameters.skip(f"{layer.prefix}attn_k_norm.")
    if window not in stores or layer.heads % stores[window][1].shape[1]:
        raise ModelError(f"{parameters.key(_SHARED)} leaves layer {layer.index} no keys to use")

    store, key, value = stores[window]
    query = ops.rope(layer.rms_norm(query, "attn_q_norm"), rope)
    return layer.attend(query, key, value, rope=None, scale=1, window=window, store=store)


def _project(layer: Layer, x: Tensor, width: int, needs_keys: bool) -> list[Tensor]:
    """Queries, then any keys and values that the file has weights for. Idle ones never run."""
    stacked = layer.has("attn_qkv.weight")
    heads = {"attn_q": layer.heads}
    if stacked or needs_keys or layer.has("attn_k.weight"):
        heads["attn_k"] = layer.kv_heads
    if stacked or layer.has("attn_v.weight"):
        heads["attn_v"] = layer.kv_heads
    flat = layer.linears(x, "attn_qkv", {name: count * width for name, count in heads.items()})
    return list(map(ops.split_heads, flat, heads.values()))


def _experts(layer: Layer, x: Tensor) -> Tensor:
    # This scale is a gain on the router's input, and not the usual factor on a product.
    routed = ops.multiply(layer.rms_norm(x), layer.vector("ffn_gate_inp.scale", x.width))
    logits = layer.linear(routed, "ffn_gate_inp", layer.count("expert_count"), scaled=False)
    scores = ops.normalise(ops.scale(logits, x.width**-0.5), ops.Norm.SOFTMAX)
    choices = choose(layer, scores)
    results = run_experts(layer, layer.rms_norm(x, "pre_ffw_norm_2"), choices, Activation.GELU)
    return layer.rms_norm(ops.mix(results, ops.weigh(scores, choices)), "post_ffw_norm_2")
