"""Tiny models that each use one optional feature of a file."""

import numpy as np

from tests.tiny import tiny_model

LINEAR = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
LONGROPE = {
    "rope.scaling.type": "longrope",
    "rope.scaling.attn_factor": 1.2,
    "rope.scaling.original_context_length": 256,
}
FACTORS = ("rope_factors_long", "rope_factors_short")

VARIANTS = {
    "plain": {},
    "tied": {"tied": True},
    "wide heads": {"head_width": 40},
    "narrow values": {"value_width": 10},
    "one kv head": {"kv_heads": 1},
    "absent keys": {
        "kv_heads": 4,
        "settings": dict.fromkeys(
            ["attention.head_count_kv", "attention.key_length", "attention.value_length"]
        ),
    },
    "biases": {"extras": ["bias"]},
    "scales": {"extras": ["bias", "scale"]},
    "fused": {"extras": ["bias"], "fused": True},
    "base": {"settings": {"rope.freq_base": 5e5}},
    "partial": {"settings": {"rope.dimension_count": 6}},
    "linear": {"settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "unscaled": {"settings": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}},
    "yarn": {"settings": YARN},
    "yarn, partial": {"settings": {**YARN, "rope.dimension_count": 12}},
    "yarn, whole ramp": {"settings": {**YARN, "rope.scaling.yarn_truncate": False}},
    "rope_freqs": {"factors": ["rope_freqs"]},
    "longrope": {"settings": LONGROPE, "factors": FACTORS},
}


def decoded(tensors):
    return {name: x[0].decode(x[1]) if type(x) is tuple else x for name, x in tensors.items()}


def rotated(metadata, tensors, listed=(*LINEAR, "attn_qkv", "output"), embedding=True, **keys):
    """The metadata of a file whose stored weights are to be taken as rotated."""
    names = [name for name in tensors if name.endswith(".weight") and name.split(".")[-2] in listed]
    tied = embedding and "output.weight" not in tensors
    widths = sorted({tensors[name].shape[1] for name in [*names, "token_embd.weight"]})[::-1]
    settings = {
        "version": 2 if tied else 1,
        "tied_output": tied or None,
        "block_size": 32,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.random.default_rng(2).choice([-1, 1], sum(widths)).tolist(),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"] if embedding else None,
    } | keys
    return metadata | {f"prism.hadamard.{k}": v for k, v in settings.items() if v is not None}


def variant(
    architecture, settings=None, factors=(), extras=(), fused=False, value_width=None, **shape
):
    """Metadata and float tensors. A setting of None is left out."""
    metadata, tensors = tiny_model(architecture, **shape)
    tensors = decoded(tensors)
    settings, rng = dict(settings or {}), np.random.default_rng(1)
    for name in factors:
        tensors[f"{name}.weight"] = rng.uniform(1, 8, 8).astype(np.float32)
    for block in ("blk.0.", "blk.1."):
        if value_width:
            settings["attention.value_length"] = value_width
            tensors[f"{block}attn_v.weight"] = tensors[f"{block}attn_v.weight"][: 2 * value_width]
            output = tensors[f"{block}attn_output.weight"]
            tensors[f"{block}attn_output.weight"] = output[:, : 4 * value_width].copy()
        for name in (block + name for name in LINEAR):
            if "bias" in extras:
                tensors[f"{name}.bias"] = rng.normal(0, 0.3, len(tensors[f"{name}.weight"]))
            if "scale" in extras:
                tensors[f"{name}.scale"] = rng.uniform(0.5, 1.5, 1)
        for kind in ("weight", *extras) if fused else ():
            parts = [tensors.pop(f"{block}attn_{name}.{kind}") for name in "qkv"]
            tensors[f"{block}attn_qkv.{kind}"] = np.concatenate(parts)
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    return {key: value for key, value in metadata.items() if value is not None}, tensors
