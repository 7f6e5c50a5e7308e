"""Random models with recurrences or experts: the plain tiny model, with some parts exchanged."""

import numpy as np

from prism.formats import FORMATS
from tests.tiny import tiny_model
from tests.weights import random_weights

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm")
DENSE = ("ffn_gate", "ffn_up", "ffn_down")


class Draft:
    """Takes the keywords of `tiny_model`. Names of tensors here leave out the layer."""

    def __init__(self, architecture, base="qwen3", type="F32", **size):
        metadata, self.tensors = tiny_model(base, type=type, **size)
        self.metadata = {
            key.replace(f"{base}.", f"{architecture}."): x for key, x in metadata.items()
        }
        self.metadata["general.architecture"] = self.architecture = architecture
        self.type, self.rng = type, np.random.default_rng(3)
        self.layers, self.width = range(self["block_count"]), self["embedding_length"]

    def __getitem__(self, key):
        return self.metadata[f"{self.architecture}.{key}"]

    def set(self, settings):
        self.metadata |= {f"{self.architecture}.{key}": x for key, x in settings.items()}

    def remove(self, layers, *names):
        for name in (f"blk.{layer}.{name}.weight" for layer in layers for name in names):
            del self.tensors[name]

    def add_matrices(self, layers, shapes):
        for name, shape in _in_each(layers, shapes):
            format = FORMATS[self.type(name) if callable(self.type) else self.type]
            weights = random_weights(format, shape, self.rng, shape[-1] ** -0.5)
            self.tensors[f"{name}.weight"] = format, weights

    def add_floats(self, layers, low, high, shapes):
        for name, shape in _in_each(layers, shapes):
            self.tensors[name] = self.rng.uniform(low, high, shape).astype(np.float32)

    def add_gains(self, layers, shapes):
        self.add_floats(layers, 0.5, 1.5, {f"{name}.weight": x for name, x in shapes.items()})

    def use_experts(self, layers, experts, used, fused=False):
        rows, width = self["feed_forward_length"], self.width
        self.set({"expert_count": experts, "expert_used_count": used})
        self.set({"expert_feed_forward_length": rows})
        self.remove(layers, *DENSE)
        parts = {"gate_up": 2 * rows} if fused else {"gate": rows, "up": rows}
        shapes = {f"ffn_{name}_exps": (experts, count, width) for name, count in parts.items()}
        self.add_matrices(layers, shapes | {"ffn_down_exps": (experts, width, rows)})
        limit = 2 * width**-0.5
        self.add_floats(layers, -limit, limit, {"ffn_gate_inp.weight": (experts, width)})

    def use_states(self, layers, heads, groups, key_width, value_width):
        """What DeltaNet and Mamba have in common. Gives the channels, and the values among them."""
        values = heads * value_width
        channels = values + 2 * groups * key_width
        self.set({"ssm.time_step_rank": heads, "ssm.group_count": groups, "ssm.conv_kernel": 4})
        self.set({"ssm.state_size": key_width, "ssm.inner_size": values})
        self.remove(layers, *ATTENTION)
        self.add_floats(layers, -1, 1, {"ssm_conv1d.weight": (channels, 4), "ssm_dt.bias": heads})
        self.add_matrices(layers, {"ssm_out": (self.width, values)})
        return channels, values

    def finish(self):
        return self.metadata, self.tensors


def qwen35(state_heads=6, key_heads=2, state=16, interval=2, fused=False, experts=0, **size):
    model = Draft("qwen35moe" if experts else "qwen35", **{"layers": 4} | size)
    layers, width, head_width = model.layers, model.width, model["attention.key_length"]
    model.set({"full_attention_interval": interval, "rope.dimension_count": head_width // 4})
    model.set({"rope.freq_base": 1e7, "rope.dimension_sections": [11, 11, 10, 0]})
    model.remove(layers, "ffn_norm")
    model.add_gains(layers, {"post_attention_norm": width})
    attending = layers[interval - 1 :: interval]
    queries = model["attention.head_count"] * head_width
    model.add_matrices(attending, {"attn_q": (2 * queries, width)})

    recurring = [layer for layer in layers if layer not in attending]
    channels, values = model.use_states(recurring, state_heads, key_heads, state, state)
    rows = {"attn_qkv": channels, "attn_gate": values}
    rows |= {"ssm_beta": state_heads, "ssm_alpha": state_heads}
    if fused:
        rows = {"attn_qkv_gate": channels + values, "ssm_beta_alpha": 2 * state_heads}
    model.add_matrices(recurring, {name: (count, width) for name, count in rows.items()})
    model.add_floats(recurring, -0.5, -0.01, {"ssm_a": state_heads})
    model.add_gains(recurring, {"ssm_norm": state})
    if experts:
        model.use_experts(layers, experts, used=2, fused=fused)
        model.set({"expert_shared_feed_forward_length": 32})
        shared = {"gate": (32, width), "up": (32, width), "down": (width, 32)}
        model.add_matrices(layers, {f"ffn_{name}_shexp": x for name, x in shared.items()})
        model.add_floats(layers, -0.2, 0.2, {"ffn_gate_inp_shexp.weight": width})
    return model.finish()


def lfm2(experts=0, **size):
    model = Draft("lfm2moe" if experts else "lfm2", layers=4, **size)
    width, convolving = model.width, (0, 2)
    model.tensors["token_embd_norm.weight"] = model.tensors.pop("output_norm.weight")
    model.set({"attention.head_count_kv": [0, 2, 0, 2], "shortconv.l_cache": 3})
    model.remove(convolving, *ATTENTION)
    shapes = {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
    model.add_matrices(convolving, shapes)
    model.add_floats(convolving, -0.5, 0.5, {"shortconv.conv.weight": (width, 3)})
    if experts:
        model.set({"leading_dense_block_count": 1, "expert_gating_func": 2})
        model.use_experts(model.layers[1:], experts, used=2)
        model.add_floats(model.layers[1:], -0.2, 0.2, {"exp_probs_b.bias": experts})
    return model.finish()


def mamba2(groups=2, **size):
    model = Draft("mamba2", **size)
    layers, heads = model.layers, 8
    model.set({"attention.head_count": 0, "attention.head_count_kv": 0, "feed_forward_length": 0})
    model.remove(layers, "ffn_norm", *DENSE)
    channels, values = model.use_states(layers, heads, groups, key_width=32, value_width=16)
    model.add_matrices(layers, {"ssm_in": (values + channels + heads, model.width)})
    model.add_floats(layers, -1, 1, {"ssm_conv1d.bias": channels, "ssm_d": (heads, 1)})
    model.add_floats(layers, -0.5, -0.01, {"ssm_a": (heads, 1)})
    model.add_gains(layers, {"ssm_norm": (groups, values // groups)})
    return model.finish()


def gpt_oss(experts=5, **size):
    model = Draft("gpt-oss", base="llama", layers=4, **size)
    layers, width, rows = model.layers, model.width, model["feed_forward_length"]
    model.set({"attention.sliding_window": 20})
    model.remove(layers, "ffn_norm")
    model.add_gains(layers, {"post_attention_norm": width})
    model.use_experts(layers, experts, used=3)
    model.add_floats(layers, -1, 3, {"attn_sinks.weight": model["attention.head_count"]})
    biases = {"attn_output": width, "ffn_gate_inp": experts, "ffn_down_exps": (experts, width)}
    model.add_floats(layers, -0.5, 0.5, {f"{name}.bias": x for name, x in biases.items()})
    # Wide enough to reach the limits at which the activations are clipped.
    wide = dict.fromkeys(["ffn_gate_exps.bias", "ffn_up_exps.bias"], (experts, rows))
    model.add_floats(layers, -9, 9, wide)
    return model.finish()


def with_experts(architecture, base="qwen3", experts=5, used=2, settings=(), **size):
    model = Draft(architecture, base, **size)
    model.use_experts(model.layers, experts, used)
    model.set(dict(settings))
    return model.finish()


def _in_each(layers, shapes):
    return [(f"blk.{layer}.{name}", shape) for layer in layers for name, shape in shapes.items()]
