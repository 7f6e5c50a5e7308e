"""Llama 2 and 3, Mistral and SmolLM. Qwen2 differs only in its rope pairs and in having biases."""

from prism.architectures.blocks import Family, Layer
from prism.graph import Tensor, ops


def block(x: Tensor, layer: Layer) -> Tensor:
    query, key, value = layer.project_heads(layer.rms_norm(x, "attn_norm"))
    x = ops.add(x, layer.attend(query, key, value))
    return ops.add(x, layer.swiglu(layer.rms_norm(x, "ffn_norm")))


LLAMA = Family(block, interleaved_rope=True)
QWEN2 = Family(block, interleaved_rope=False)
