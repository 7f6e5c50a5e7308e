"""Ministral 3: Llama whose queries grow with each multiple of the original context."""

from dataclasses import replace

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.llama import feed_forward
from prism.architectures.rope import original_context, read_rope
from prism.graph import ops


def mistral3(model: Layer) -> Outputs:
    parameters = model.parameters
    key_rope = query_rope = read_rope(
        parameters, model.head_width(), model.context, interleaved=True
    )
    if growth := parameters.real("attention.temperature_scale", 0):
        # The growth rides on the rope, so it would miss any dimensions that pass through.
        parameters.require("rope.dimension_count", model.head_width(), 0)
        query_rope = replace(key_rope, temperature=(growth, original_context(parameters)))
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        query, key = ops.rope(query, query_rope), ops.rope(key, key_rope)
        x = ops.add(x, layer.attend(query, key, value, rope=None))
        x = ops.add(x, feed_forward(layer, layer.rms_norm(x, "ffn_norm")))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
