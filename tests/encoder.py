"""A tiny BERT, and a float64 pass over it that shares no code with prism."""

import numpy as np

from tests.text.vocabulary import configured, tiny_vocabulary

WIDTH, HEADS, FEED_FORWARD, EPSILON = 64, 4, 96, 1e-3
CLS, SEP = 317, 319


def tiny_bert(context=128, pooling_type=1):
    rng = np.random.default_rng(0)
    settings = {
        "block_count": 2,
        "context_length": context,
        "embedding_length": WIDTH,
        "feed_forward_length": FEED_FORWARD,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": EPSILON,
        "attention.causal": False,
        "pooling_type": pooling_type,
    }
    metadata = {"general.architecture": "bert"} | {f"bert.{k}": v for k, v in settings.items()}
    metadata = configured(metadata | tiny_vocabulary(), add_bos_token=True, add_eos_token=True)

    tables = {"token_embd": 320, "position_embd": context, "token_types": 2}
    tensors = {f"{name}.weight": rng.normal(size=(rows, WIDTH)) for name, rows in tables.items()}
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    layer |= dict.fromkeys(["attn_output_norm", "layer_output_norm"], (WIDTH,))
    layer |= {"ffn_up": (FEED_FORWARD, WIDTH), "ffn_down": (WIDTH, FEED_FORWARD)}
    shapes = {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    for name, shape in (shapes | {"token_embd_norm": (WIDTH,)}).items():
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])
    return metadata, tensors


def bert_states(tensors, tokens):
    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["token_embd.weight"][tokens] + tensors["position_embd.weight"][: len(tokens)]
    x = norm(x + tensors["token_types.weight"][0], "token_embd_norm")
    for block in ("blk.0.", "blk.1."):
        q, k, v = (linear(x, f"{block}attn_{name}").reshape(len(x), HEADS, -1) for name in "qkv")
        weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5)
        mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(x.shape), block + "attn_output")
        x = norm(x, block + "attn_output_norm")
        up = linear(x, block + "ffn_up")
        up *= (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        x = norm(x + linear(up, block + "ffn_down"), block + "layer_output_norm")
    return x
