"""Writes GGUF models with random weights, tiny by default."""

import gguf
import numpy as np

from prism.formats import FORMATS
from tests.text.vocabulary import tiny_vocabulary
from tests.weights import random_weights


def tiny_model(
    architecture="llama",
    *,
    type="F32",
    layers=2,
    width=64,
    feed_forward=96,
    heads=4,
    kv_heads=2,
    head_width=None,
    vocabulary=320,
    context=1024,
    tied=False,
    seed=0,
):
    """Metadata, and tensors as float arrays or (format, raw bytes), to change and then write.

    `type` names the type of the matrices, or is a function from a tensor's name to that.
    """
    rng, head_width = np.random.default_rng(seed), head_width or width // heads
    settings = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": feed_forward,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {"general.architecture": architecture}
    metadata.update({f"{architecture}.{key}": value for key, value in settings.items()})
    if vocabulary == 320:
        metadata.update(tiny_vocabulary())
    else:
        metadata.update({"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": vocabulary})

    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (vocabulary, width)
    layer = {
        "attn_norm": (width,),
        "attn_q": (heads * head_width, width),
        "attn_k": (kv_heads * head_width, width),
        "attn_v": (kv_heads * head_width, width),
        "attn_output": (width, heads * head_width),
        "ffn_norm": (width,),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    if architecture == "qwen3":
        layer.update(attn_q_norm=(head_width,), attn_k_norm=(head_width,))
    shapes.update(
        {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    )

    tensors = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, shape).astype(np.float32)
        else:
            format = FORMATS[type(name) if callable(type) else type]
            tensors[f"{name}.weight"] = format, random_weights(format, shape, rng, shape[1] ** -0.5)
    return metadata, tensors


def write_model(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            format, raw = tensor
            shape = (*raw.shape[:-1], raw.shape[-1] // format.size * format.weights)
            # Signed bytes keep the writer from looking up a type that it may not know.
            writer.add_tensor(name, raw.view(np.int8), raw_shape=shape, raw_dtype=format.id)
        else:
            writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
