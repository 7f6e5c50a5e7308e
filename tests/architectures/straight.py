"""Float64 forward passes of the families in `hybrids`, a token at a time, in the papers' terms."""

from collections import defaultdict

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def rms(x, gain):
    return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


class Block:
    """One layer: its tensors, and what it remembers."""

    def __init__(self, settings, tensors, index):
        prefix = f"blk.{index}."
        self.w = {
            name.removeprefix(prefix).removesuffix(".weight"): x
            for name, x in tensors.items()
            if name.startswith(prefix)
        }
        self.settings, self.index, self.past, self.state = settings, index, defaultdict(list), 0

    def linear(self, name, x, expert=...):
        bias = self.w[f"{name}.bias"][expert] if f"{name}.bias" in self.w else 0
        return self.w[name][expert] @ x + bias

    def stacked(self, name, x, parts, expert=...):
        names = [name] if name in self.w else parts
        return np.concatenate([self.linear(name, x, expert) for name in names])

    def swiglu(self, x, suffix=""):
        gate, up = self.linear(f"ffn_gate{suffix}", x), self.linear(f"ffn_up{suffix}", x)
        return self.linear(f"ffn_down{suffix}", silu(gate) * up)

    def experts(self, x, score=np.exp, combine=lambda gate, up: silu(gate) * up):
        scores = score(self.linear("ffn_gate_inp", x))
        ranked = np.argsort(scores + self.w.get("exp_probs_b.bias", 0))
        chosen, total = ranked[-self.settings["expert_used_count"] :], 0
        for expert in chosen:
            both = self.stacked("ffn_gate_up_exps", x, ["ffn_gate_exps", "ffn_up_exps"], expert)
            total += scores[expert] * self.linear(
                "ffn_down_exps", combine(*both.reshape(2, -1)), expert
            )
        return total / scores[chosen].sum()

    def convolve(self, name, x):
        self.past["inputs"].append(x)
        pairs = zip(self.w[name].T[::-1], self.past["inputs"][::-1], strict=False)
        return sum(tap * earlier for tap, earlier in pairs) + self.w.get(f"{name}.bias", 0)

    def attention(self, x, gated=False, window=0):
        width, heads = self.settings["attention.key_length"], self.settings["attention.head_count"]
        q = self.linear("attn_q", x).reshape(heads, -1)
        q, gate = q[:, :width], sigmoid(q[:, width:]) if gated else 1
        k, v = (self.linear(name, x).reshape(-1, width) for name in ("attn_k", "attn_v"))
        if "attn_q_norm" in self.w:
            q, k = rms(q, self.w["attn_q_norm"]), rms(k, self.w["attn_k_norm"])
        pairs = self.settings.get("rope.dimension_count", width) // 2
        speeds = self.settings.get("rope.freq_base", 1e4) ** -(np.arange(pairs) / pairs)
        turn = np.exp(1j * len(self.past["cache"]) * speeds)
        for y in (q, k):
            turned = (y[:, :pairs] + 1j * y[:, pairs : 2 * pairs]) * turn
            y[:, : 2 * pairs] = np.hstack([turned.real, turned.imag])
        self.past["cache"].append(np.repeat([k, v], heads // len(k), axis=1))
        keys, values = np.stack(self.past["cache"][-window:], axis=2)
        weights = np.exp(np.einsum("hd,htd->ht", q, keys) / width**0.5)
        totals = weights.sum(axis=1) + np.exp(self.w.get("attn_sinks", -np.inf))
        mixed = np.einsum("ht,htd->hd", weights / totals[:, None], values)
        return self.linear("attn_output", (mixed * gate).ravel())

    def delta_net(self, x):
        n_v, n_k = self.settings["ssm.time_step_rank"], self.settings["ssm.group_count"]
        u = self.stacked("attn_qkv_gate", x, ["attn_qkv", "attn_gate"]).reshape(2 * (n_k + n_v), -1)
        c, z = silu(self.convolve("ssm_conv1d", u[:-n_v].ravel())), u[-n_v:]
        q, k, v = np.split(c.reshape(2 * n_k + n_v, -1), [n_k, 2 * n_k])
        q, k = (y / np.sqrt(np.sum(y**2, -1, keepdims=True) + 1e-5) for y in (q, k))
        q, k = (np.tile(y, (n_v // n_k, 1))[..., None] for y in (q, k))
        beta, alpha = self.stacked("ssm_beta_alpha", x, ["ssm_beta", "ssm_alpha"]).reshape(2, -1)
        g = (1 + np.exp(alpha + self.w["ssm_dt.bias"])) ** self.w["ssm_a"]
        g, beta, v = g[:, None, None], sigmoid(beta)[:, None, None], v[..., None]
        forget = np.eye(k.shape[1]) - beta * k @ k.mT
        self.state = (g * self.state * np.ones_like(forget)) @ forget + beta * v @ k.mT
        o = (self.state @ q)[..., 0] / np.sqrt(q.shape[1])
        return self.linear("ssm_out", (rms(o, self.w["ssm_norm"]) * silu(z)).ravel())

    def qwen35(self, x):
        h = rms(x, self.w["attn_norm"])
        x = x + (self.delta_net(h) if "ssm_a" in self.w else self.attention(h, gated=True))
        h = rms(x, self.w["post_attention_norm"])
        if "ffn_gate" in self.w:
            return x + self.swiglu(h)
        shared = sigmoid(self.w["ffn_gate_inp_shexp"] @ h) * self.swiglu(h, "_shexp")
        return x + self.experts(h) + shared

    def lfm2(self, x):
        h = rms(x, self.w["attn_norm"])
        if "attn_q" in self.w:
            x = x + self.attention(h, window=self.settings.get("attention.sliding_window", 0))
        else:
            b, c, h = self.linear("shortconv.in_proj", h).reshape(3, -1)
            x = x + self.linear("shortconv.out_proj", c * self.convolve("shortconv.conv", b * h))
        h = rms(x, self.w["ffn_norm"])
        return x + (self.swiglu(h) if "ffn_gate" in self.w else self.experts(h, sigmoid))

    def mamba2(self, x):
        heads, groups = self.settings["ssm.time_step_rank"], self.settings["ssm.group_count"]
        inner = self.settings["ssm.inner_size"]
        z, u, dt = np.split(self.linear("ssm_in", rms(x, self.w["attn_norm"])), [inner, -heads])
        u, bc = np.split(silu(self.convolve("ssm_conv1d", u)), [inner])
        b, c = bc.reshape(2, groups, 1, -1).repeat(heads // groups, axis=1)
        u, dt = u.reshape(heads, -1), np.log1p(np.exp(dt + self.w["ssm_dt.bias"]))[:, None]
        self.state = np.exp(dt * self.w["ssm_a"])[..., None] * self.state + (dt * u)[..., None] * b
        y = ((self.state * c).sum(axis=-1) + self.w["ssm_d"] * u).ravel() * silu(z)
        return x + self.linear("ssm_out", rms(y.reshape(groups, -1), self.w["ssm_norm"]).ravel())

    def gpt_oss(self, x):
        def combine(gate, up):
            return silu(1.702 * gate.clip(None, 7)) / 1.702 * (up.clip(-7, 7) + 1)

        window = 0 if self.index % 2 else self.settings["attention.sliding_window"]
        x = x + self.attention(rms(x, self.w["attn_norm"]), window=window)
        return x + self.experts(rms(x, self.w["post_attention_norm"]), combine=combine)

    def qwen3(self, x):
        x = x + self.attention(rms(x, self.w["attn_norm"]))
        return x + self.experts(rms(x, self.w["ffn_norm"]))


def forward(metadata, tensors, tokens):
    """Logits [tokens, vocabulary], from tensors of floats."""
    family = metadata["general.architecture"]
    settings = {key.removeprefix(f"{family}."): x for key, x in metadata.items()}
    step = getattr(Block, family.removesuffix("moe").replace("-", "_"))
    blocks = [Block(settings, tensors, index) for index in range(settings["block_count"])]
    states = tensors["token_embd.weight"][tokens].astype(np.float64)
    for block in blocks:
        states = np.array([step(block, x) for x in states])
    gain = tensors["token_embd_norm.weight" if "lfm2" in family else "output_norm.weight"]
    return rms(states, gain) @ tensors.get("output.weight", tensors["token_embd.weight"]).T
