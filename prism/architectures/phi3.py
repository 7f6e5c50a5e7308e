"""Phi-3 and Phi-4: Llama with stacked weights, and in some sizes a window on every layer."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.rope import read_rope
from prism.graph import ops
from prism.graph.ops import Activation


def phi3(model: Layer) -> Outputs:
    rope = read_rope(model.parameters, model.head_width(), model.context, interleaved=False)
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        # llama.cpp passes over this window, but the models were trained with it.
        x = ops.add(x, layer.attend(query, key, value, rope, window=layer.window()))

        rows = dict.fromkeys(("ffn_gate", "ffn_up"), layer.count("feed_forward_length"))
        gate, up = layer.linears(layer.rms_norm(x, "ffn_norm"), "ffn_up", rows)
        hidden = ops.multiply(ops.activate(gate, Activation.SILU), up)
        x = ops.add(x, layer.linear(hidden, "ffn_down", x.width))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
