"""SmolLM3: Llama with no rope in every fourth layer."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.rope import read_rope
from prism.graph import ops


def smollm3(model: Layer) -> Outputs:
    rope = read_rope(model.parameters, model.head_width(), model.context, interleaved=True)
    x = model.embed()
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        x = ops.add(x, layer.attend(query, key, value, None if layer.index % 4 == 3 else rope))
        x = ops.add(x, layer.gated(layer.rms_norm(x, "ffn_norm")))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
