"""Granite, dense or with experts: Llama with factors on its input, scores, branches and logits."""

from prism.architectures.blocks import Layer, Outputs
from prism.architectures.llama import feed_forward
from prism.architectures.rope import read_rope
from prism.graph import ops


def granite(model: Layer) -> Outputs:
    parameters, rope = model.parameters, None
    # Dense files borrow this flag to say whether there is any rope.
    if parameters.metadata.flag("granite.rope.scaling.finetuned", True):
        rope = read_rope(parameters, model.head_width(), model.context, interleaved=True)
    score_scale = parameters.real("attention.scale", model.head_width() ** -0.5)
    branch_scale = parameters.real("residual_scale", 1)
    shared_rows = parameters.whole("expert_shared_feed_forward_length")

    x = ops.scale(model.embed(), parameters.real("embedding_scale", 1))
    for layer in model.layers():
        query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
        x = ops.add(x, ops.scale(layer.attend(query, key, value, rope, score_scale), branch_scale))

        normed = layer.rms_norm(x, "ffn_norm")
        fed = feed_forward(layer, normed)
        if shared_rows and parameters.whole("expert_count"):
            fed = ops.add(fed, layer.gated(normed, suffix="_shexp", rows=shared_rows))
        x = ops.add(x, ops.scale(fed, branch_scale))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, ops.scale(model.logits(x), 1 / parameters.real("logit_scale", 1)))
