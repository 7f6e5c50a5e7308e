"""Qwen3: each head's queries and keys are normalised."""

from prism.architectures.blocks import Family, Layer
from prism.graph import Tensor, ops


def block(x: Tensor, layer: Layer) -> Tensor:
    query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
    query, key = layer.rms_norm(query, "attn_q_norm"), layer.rms_norm(key, "attn_k_norm")
    x = ops.add(x, layer.attend(query, key, value))
    return ops.add(x, layer.swiglu(layer.rms_norm(x, "ffn_norm")))


QWEN3 = Family(block, interleaved_rope=False)
