"""Qwen3, dense or with experts: each head's queries and keys are normalised."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.llama import feed_forward
from prism.architectures.rope import read_rope
from prism.graph import ops


def qwen3(model: Layer) -> Outputs:
    rope = read_rope(model.parameters, model.head_width(), model.context, interleaved=False)
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        query, key = layer.rms_norm(query, "attn_q_norm"), layer.rms_norm(key, "attn_k_norm")
        x = ops.add(x, layer.attend(query, key, value, rope))
        x = ops.add(x, feed_forward(layer, layer.rms_norm(x, "ffn_norm")))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
