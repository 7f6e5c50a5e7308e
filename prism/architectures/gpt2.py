"""GPT-2: learnt positions, layer norms, and a feed-forward block with no gate."""

from prism.architectures.blocks import Layer, Outputs
from prism.graph import ops


def gpt2(model: Layer) -> Outputs:
    x = ops.add(model.embed(), model.embed_positions())
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.layer_norm(x, "attn_norm"))
        x = ops.add(x, layer.attend(query, key, value, rope=None))
        x = ops.add(x, layer.ungated(layer.layer_norm(x, "ffn_norm")))
    x = model.layer_norm(x, "output_norm")
    return Outputs(x, model.logits(x))
