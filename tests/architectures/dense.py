"""Tiny models with what sets each of the attention-only families apart."""

import numpy as np

from tests.architectures.variants import FACTORS, YARN, variant

WINDOW = {"attention.sliding_window": 24}
EXPERTS = {"expert_count": 5, "expert_used_count": 2}
LINEAR_ROPE = {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
GRANITE = {
    "embedding_scale": 6.0,
    "attention.scale": 0.1,
    "residual_scale": 0.4,
    "logit_scale": 3.0,
}
GEMMA4 = {
    **WINDOW,
    "attention.sliding_window_pattern": [True, False, True, False, True, False],
    "attention.head_count_kv": [2, 1] * 3,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.key_length_swa": 16,
    "attention.value_length_swa": 16,
    "rope.dimension_count": 32,
    "rope.dimension_count_swa": 16,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 5e3,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
MINISTRAL = {
    **YARN,
    "rope.scaling.original_context_length": 32,
    "rope.scaling.yarn_beta_fast": 4.0,
    "rope.scaling.yarn_log_multiplier": 0.7,
    "attention.temperature_scale": 0.3,
}

CASES = {
    "gemma2": (4, {**WINDOW, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2, 27B": (46, WINDOW),
    "gemma3": (7, WINDOW | LINEAR_ROPE),
    "gemma3, no window": (2, LINEAR_ROPE),
    "gemma3, own period": (4, {**WINDOW, **LINEAR_ROPE, "attention.sliding_window_pattern": 3}),
    "gemma3, 27B": (62, WINDOW),
    "gemma4, shared keys": (
        6,
        {
            **GEMMA4,
            "attention.shared_kv_layers": 2,
            "embedding_length_per_layer_input": 8,
            "feed_forward_length": [96] * 4 + [192] * 2,
        },
    ),
    "gemma4, experts": (6, {**GEMMA4, **EXPERTS, "expert_feed_forward_length": 96}),
    "phi3": (2, {"rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.2}),
    "phi3, window": (2, WINDOW),
    "mistral3": (2, MINISTRAL),
    "mistral3, experts": (2, MINISTRAL | EXPERTS),
    "granite": (2, GRANITE),
    "granite, no rope": (2, {**GRANITE, "rope.scaling.finetuned": False}),
    "granitemoe": (2, {**GRANITE, **EXPERTS, "expert_shared_feed_forward_length": 32}),
    "smollm3": (5, {}),
    "gpt2": (2, {"attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": None}),
    "llama, experts": (2, EXPERTS),
}


class Weights(dict):
    """Tensors by name. Each method adds random ones."""

    def __init__(self, tensors):
        super().__init__(tensors)
        self.rng = np.random.default_rng(3)

    def matrix(self, name, *shape):
        self[f"{name}.weight"] = self.rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)

    def gain(self, name, width, kind="weight"):
        self[f"{name}.{kind}"] = self.rng.uniform(0.5, 1.5, width).astype(np.float32)

    def gated(self, block, suffix, rows, *experts):
        for name, shape in {"gate": (rows, 64), "up": (rows, 64), "down": (64, rows)}.items():
            self.matrix(f"{block}ffn_{name}{suffix}", *experts, *shape)

    def stack(self, name, *parts):
        self[f"{name}.weight"] = np.concatenate([self.pop(f"{x}.weight") for x in parts], axis=-2)


def dense_model(case, **changes):
    """Metadata and float tensors. `changes` are to the settings, and leave the tensors alone."""
    family, (layers, settings) = case.split(",")[0], CASES[case]
    metadata, tensors = variant(
        family,
        settings | changes,
        layers=layers,
        factors=FACTORS if case == "phi3" else (),
        **({"tied": True, "head_width": 24} if "gemma" in family else {}),
        **({"extras": ["bias"], "kv_heads": 4} if family == "gpt2" else {}),
        fused=family in ("phi3", "gpt2"),
    )
    weights = Weights(tensors)
    for index in range(layers):
        block = f"blk.{index}."
        if "expert_count" in settings:
            weights.matrix(block + "ffn_gate_inp", 5, 64)
            weights.gated(block, "_exps", 96, 5)
            for name in ("gate", "up", "down") if family != "gemma4" else ():
                del weights[f"{block}ffn_{name}.weight"]
        if "expert_shared_feed_forward_length" in settings:
            weights.gated(block, "_shexp", 32)
        if family == "phi3":
            weights.stack(block + "ffn_up", block + "ffn_gate", block + "ffn_up")
        for name in ("post_attention_norm", "post_ffw_norm") if "gemma" in family else ():
            weights.gain(block + name, 64)
        for name in ("attn_q_norm", "attn_k_norm") if family == "gemma3" else ():
            weights.gain(block + name, 24)
    if family == "gemma4":
        _gemma4(weights, settings)
    if family == "gpt2":
        weights.matrix("position_embd", 1024, 64)
        for name in list(weights):
            if "norm" in name:
                weights.gain(name.removesuffix(".weight"), 64, "bias")
            if "ffn_gate" in name:
                del weights[name]
    return metadata, weights


def _gemma4(weights, settings):
    weights["rope_freqs.weight"] = np.repeat([1, 1e30], [4, 12])
    if extra := settings["embedding_length_per_layer_input"]:
        weights.matrix("per_layer_token_embd", 320, 6 * extra)
        weights.matrix("per_layer_model_proj", 6 * extra, 64)
        weights.gain("per_layer_proj_norm", extra)
    for index, (kv_heads, width) in enumerate([(2, 16), (1, 32)] * 3):
        block = f"blk.{index}."
        weights.matrix(block + "attn_output", 64, 4 * width)
        for name, heads in {"q": 4, "k": kv_heads, "v": kv_heads}.items():
            weights.matrix(f"{block}attn_{name}", heads * width, 64)
        for name in ("attn_q_norm", "attn_k_norm"):
            weights.gain(block + name, width)
            weights[f"{block}{name}.weight"] *= width**-0.25  # Scores have no scale of their own.
        weights.gain(block + "layer_output_scale", 1)
        if extra:
            weights.gated(block, "", settings["feed_forward_length"][index])
            weights.matrix(block + "inp_gate", extra, 64)
            weights.matrix(block + "proj", 64, extra)
            weights.gain(block + "post_norm", 64)
        else:
            weights.stack(
                block + "ffn_gate_up_exps", block + "ffn_gate_exps", block + "ffn_up_exps"
            )
            weights.gain(block + "ffn_gate_inp", 64, "scale")
            weights[block + "ffn_gate_inp.scale"] *= 8
            weights.gain(block + "ffn_down_exps", 5, "scale")
            for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
                weights.gain(block + name, 64)
    # Some files keep the idle weights of layers that share keys, and some drop them.
    shared = ("5.attn_k", "5.attn_v", "5.attn_k_norm")
    for name in shared if extra else ("1.attn_v", "3.attn_v", "5.attn_v"):
        del weights[f"blk.{name}.weight"]
