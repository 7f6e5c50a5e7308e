"""BERT: an encoder. Each token sees its whole text, and a norm follows each residual sum."""

from prism.architectures.blocks import Layer, Outputs
from prism.graph import ops


def bert(model: Layer) -> Outputs:
    parameters, width = model.parameters, model.width
    x = ops.add(model.embed(), model.embed_positions())
    if (name := "token_types.weight") in parameters:
        # A text is always the first sentence of a pair.
        x = ops.add(x, ops.constant(parameters.values(name, parameters.shape(name)[0], width)[0]))
    x = model.layer_norm(x, "token_embd_norm")
    for layer in model.layers():
        attended = layer.attend(*layer.project_heads(x), rope=None, causal=False)
        x = layer.layer_norm(ops.add(x, attended), "attn_output_norm")
        x = layer.layer_norm(ops.add(x, layer.ungated(x)), "layer_output_norm")
    parameters.skip("cls.")  # A head that ranks texts has no part in their embeddings.
    return Outputs(x, None)
