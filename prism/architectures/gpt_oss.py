"""gpt-oss: attention with sinks, a window in every other layer, and experts with clipped gates."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.experts import softmax_experts
from prism.architectures.rope import read_rope
from prism.graph import ops
from prism.graph.ops import Activation


def gpt_oss(model: Layer) -> Outputs:
    parameters = model.parameters
    parameters.require("rope.freq_base_swa", parameters.real("rope.freq_base", 10000), 0)
    rope = read_rope(parameters, model.head_width(), model.context, interleaved=False)
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        window = layer.window(period=2, default=128)
        sinks = layer.vector("attn_sinks.weight", layer.heads)
        x = ops.add(x, layer.attend(query, key, value, rope, window=window, sinks=sinks))
        normed = layer.rms_norm(x, "post_attention_norm")
        fed = softmax_experts(layer, normed, Activation.CLIPPED_SWISH, Activation.CLIPPED_PLUS_ONE)
        x = ops.add(x, fed)
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
