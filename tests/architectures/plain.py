"""The attention-only families in float64, sharing no code with prism."""

import numpy as np

HALVES = ("qwen2", "qwen3", "phi3", "gemma2", "gemma3", "gemma4")
"""Their rope pairs the two halves of a head."""


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


class Plain:
    def __init__(self, metadata, tensors, context):
        self.family, self.metadata, self.context = (
            metadata["general.architecture"],
            metadata,
            context,
        )
        self.tensors = {"output.weight": tensors["token_embd.weight"], **tensors}
        self.gemma = self.family.startswith("gemma")
        self.act = gelu if self.gemma or self.family == "gpt2" else silu
        self.layers = self.setting("block_count")

    def setting(self, name, default=None):
        return self.metadata.get(f"{self.family}.{name}", default)

    def has(self, name):
        return f"{name}.weight" in self.tensors

    def norm(self, x, name=None):
        """A norm that the file lacks is left out."""
        if name and not self.has(name):
            return x
        if self.family == "gpt2":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)
        return x * self.tensors.get(f"{name}.weight", 1) + self.tensors.get(f"{name}.bias", 0)

    def linear(self, x, name):
        product = x @ self.tensors[f"{name}.weight"].T
        return product * self.tensors.get(f"{name}.scale", 1) + self.tensors.get(f"{name}.bias", 0)

    def logits(self, tokens):
        x = self.tensors["token_embd.weight"][tokens].astype(np.float64)
        x *= 8 if self.gemma else self.setting("embedding_scale", 1)
        if self.family == "gpt2":
            x += self.tensors["position_embd.weight"][: len(tokens)]
        if extra := self.setting("embedding_length_per_layer_input"):
            extras = self.linear(x, "per_layer_model_proj").reshape(len(x), -1, extra) / 8
            table = self.tensors["per_layer_token_embd.weight"][tokens].reshape(extras.shape)
            extras = (self.norm(extras, "per_layer_proj_norm") + table * extra**0.5) / 2**0.5
        branch, remembered = self.setting("residual_scale", 1), {}
        for index in range(self.layers):
            block = f"blk.{index}."
            attended = self.attention(self.norm(x, block + "attn_norm"), index, remembered)
            x = x + branch * self.norm(attended, block + "post_attention_norm")
            x = x + branch * self.norm(self.feed_forward(x, block), block + "post_ffw_norm")
            if extra:
                gated = gelu(self.linear(x, block + "inp_gate")) * extras[:, index]
                x = x + self.norm(self.linear(gated, block + "proj"), block + "post_norm")
            x = x * self.tensors.get(block + "layer_output_scale.weight", 1)
        logits = self.linear(self.norm(x, "output_norm"), "output") / self.setting("logit_scale", 1)
        return capped(
            logits, self.setting("final_logit_softcapping", 30 * (self.family == "gemma2"))
        )

    def window(self, index):
        period = {"gemma2": 2, "gemma3": 6}.get(self.family, 1000)
        pattern = self.setting("attention.sliding_window_pattern", period)
        flags = pattern if type(pattern) is list else ([1] * (pattern - 1) + [0]) * self.layers
        return flags[index] * self.setting("attention.sliding_window", 0)

    def attention(self, x, index, remembered):
        block, window, count = f"blk.{index}.", self.window(index), len(x)
        heads = self.setting("attention.head_count")
        kv_heads = np.resize(self.setting("attention.head_count_kv", heads), self.layers)[index]
        if self.has(block + "attn_qkv"):
            q, k, v = np.split(self.linear(x, block + "attn_qkv"), [64, 64 + 16 * kv_heads], axis=1)
        else:
            q, k, v = (
                self.linear(x, n) if self.has(n := f"{block}attn_{y}") else None for y in "qkv"
            )
        q = self.norm(q.reshape(count, heads, -1), block + "attn_q_norm")
        if index < self.layers - self.setting("attention.shared_kv_layers", 0):
            k, v = (y.reshape(count, kv_heads, -1) for y in (k, k if v is None else v))
            v = self.norm(v) if self.family == "gemma4" else v
            remembered[window] = self.norm(k, block + "attn_k_norm"), v
        k, v = (y.repeat(heads // kv_heads, axis=1) for y in remembered[window])

        scale = {"gemma4": 1}.get(self.family, 1 / 4 if self.layers > 40 else q.shape[-1] ** -0.5)
        scores = np.einsum("ihd,jhd->hij", self.rope(q, index), self.rope(k, index))
        scores *= self.setting("attention.scale", scale)
        if growth := self.setting("attention.temperature_scale"):
            laps = np.arange(count) // self.setting("rope.scaling.original_context_length")
            scores *= 1 + growth * np.log(1 + laps[:, None])
        if self.family == "gemma2":
            scores = capped(scores, self.setting("attn_logit_softcapping", 50))
        weights = np.triu(np.tril(np.exp(scores)), 1 - (window or count))
        mixed = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)
        return self.linear(mixed.reshape(count, -1), block + "attn_output")

    def rope(self, x, index):
        if self.family == "gpt2" or (self.family, index % 4) == ("smollm3", 3):
            return x
        if not self.setting("rope.scaling.finetuned", True):
            return x
        if self.family in ("gemma3", "gemma4") and self.window(index):
            width, magnitude = x.shape[-1], 1
            theta = self.setting("rope.freq_base_swa", 1e4) ** (-2 * np.arange(width // 2) / width)
        else:
            width = self.setting("rope.dimension_count", x.shape[-1])
            theta, magnitude = self.stretched(width)
        pairs = np.arange(width)
        real, imaginary = pairs.reshape(2, -1) if self.family in HALVES else pairs.reshape(-1, 2).T
        turns = magnitude * np.exp(1j * np.arange(len(x))[:, None, None] * theta)
        turned = (x[..., real] + 1j * x[..., imaginary]) * turns
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    def stretched(self, width):
        """Each pair's angle for one position, and the magnitude."""
        setting, tensors = self.setting, self.tensors
        base, stretch = setting("rope.freq_base", 1e4), setting("rope.scaling.factor", 1)
        original = setting("rope.scaling.original_context_length")
        pair, magnitude = np.arange(width // 2), setting("rope.scaling.attn_factor", 1)
        theta = base ** (-2 * pair / width) / tensors.get("rope_freqs.weight", 1)
        if self.has("rope_factors_long"):
            theta /= tensors[
                f"rope_factors_{'long' if self.context > original else 'short'}.weight"
            ]
        if setting("rope.scaling.type") == "linear":
            theta /= stretch
        if setting("rope.scaling.type") == "yarn":
            # The pairs whose wavelength 2 pi / theta fits 32 times, and once, in the old context.
            wavelengths = original / np.array([setting("rope.scaling.yarn_beta_fast", 32), 1])
            ends = width / 2 * np.emath.logn(base, wavelengths / (2 * np.pi))
            if setting("rope.scaling.yarn_truncate", True):
                ends = np.floor(ends[0]), np.ceil(ends[1])
            theta *= np.interp(pair, ends, [1, 1 / stretch])
            magnitude *= 0.1 * np.log(stretch) + 1
            magnitude /= 0.1 * np.log(stretch) * setting("rope.scaling.yarn_log_multiplier", 0) + 1
        return theta, magnitude

    def feed_forward(self, x, block):
        h = self.norm(x, block + "ffn_norm")
        if not self.has(block + "ffn_gate_inp"):
            return self.mlp(h, block)
        router = self.tensors[block + "ffn_gate_inp.weight"].T
        if self.family != "gemma4":
            shared = self.mlp(h, block, "_shexp") if self.has(block + "ffn_up_shexp") else 0
            return shared + self.experts(h, h @ router, block)
        scores = self.norm(x) / 8 * self.tensors[block + "ffn_gate_inp.scale"] @ router
        routed = self.experts(self.norm(x, block + "pre_ffw_norm_2"), scores, block)
        shared = self.norm(self.mlp(h, block), block + "post_ffw_norm_1")
        return shared + self.norm(routed, block + "post_ffw_norm_2")

    def mlp(self, x, block, suffix=""):
        up = self.linear(x, f"{block}ffn_up{suffix}")
        if self.family == "gpt2":
            hidden = gelu(up)
        elif self.family == "phi3":
            hidden = silu(up[:, :96]) * up[:, 96:]
        else:
            hidden = self.act(self.linear(x, f"{block}ffn_gate{suffix}")) * up
        return self.linear(hidden, f"{block}ffn_down{suffix}")

    def experts(self, x, scores, block):
        """All of them run, and those that were not chosen weigh nothing."""
        least = np.sort(scores)[:, [-self.setting("expert_used_count")]]
        weights = np.exp(scores) * (scores >= least)
        weights /= weights.sum(-1, keepdims=True)
        weights *= self.tensors.get(block + "ffn_down_exps.scale", 1)
        names = ["gate_up"] if self.has(block + "ffn_gate_up_exps") else ["gate", "up"]
        both = np.hstack([self.tensors[f"{block}ffn_{name}_exps.weight"] for name in names])
        gate, up = np.split(x @ both.mT, 2, axis=-1)
        results = (self.act(gate) * up) @ self.tensors[block + "ffn_down_exps.weight"].mT
        return np.einsum("te,etd->td", weights, results)
