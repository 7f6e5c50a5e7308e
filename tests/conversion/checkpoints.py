"""Tiny Hugging Face checkpoints with random weights, and a check of what they convert to."""

import json

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

NEIGHBOURS = [0, 4, 1, 5, 2, 6, 3, 7]
CONFIG = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.25,
    "rope_theta": 1000,
    "rope_scaling": None,
    "hidden_act": "silu",
}
LAYER = {
    "input_layernorm.weight": (64,),
    "post_attention_layernorm.weight": (64,),
    "self_attn.q_proj.weight": (32, 64),
    "self_attn.k_proj.weight": (16, 64),
    "self_attn.v_proj.weight": (16, 64),
    "self_attn.o_proj.weight": (64, 32),
    "mlp.gate_proj.weight": (48, 64),
    "mlp.up_proj.weight": (48, 64),
    "mlp.down_proj.weight": (64, 48),
}
EXTRAS = {
    "Qwen2": {f"self_attn.{x}_proj.bias": (32 if x == "q" else 16,) for x in "qkv"},
    "Qwen3": {f"self_attn.{x}_norm.weight": (8,) for x in "qk"},
}


def random_tensors(extras=None, dtype=ml_dtypes.bfloat16):
    shapes = {"model.embed_tokens.weight": (264, 64), "lm_head.weight": (264, 64)}
    shapes["model.norm.weight"] = (64,)
    for name, shape in (LAYER | (extras or {})).items():
        shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2)}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def byte_level_tokenizer():
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "hi", "Ġhi"]
    vocabulary = {entry: token for token, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("h", "i"), ("Ġ", "hi")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<think>", "<|fim|>"])
    return tokenizer


def word_piece_tokenizer(**normalizer):
    special = ["[UNK]", "[CLS]", "[SEP]"]
    entries = [*special, "cat", "Cat", "c", "s", "##s", "##e", "##é", ",", "#"]
    tokenizer = Tokenizer(models.WordPiece({entry: token for token, entry in enumerate(entries)}))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_checkpoint(folder, family="Llama", tensors=None, shards=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    architectures = {"architectures": [f"{family}ForCausalLM"]}
    write_json(folder / "config.json", architectures | CONFIG | config)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))

    tensors = tensors or random_tensors(EXTRAS.get(family))
    files = [f"model-{shard}.safetensors" for shard in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    return folder


def assert_same_weights(path, tensors, architecture, tolerance=0.0):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, values in tensors.items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values[[row // 8 * 8 + NEIGHBOURS[row % 8] for row in range(len(values))]]
        tensor = found.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        decoded = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(decoded, values.astype(np.float32), rtol=0, atol=tolerance)
    assert not found
