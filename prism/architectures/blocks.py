"""The parts that model families share. A name such as "attn_q" is the start of a tensor's name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap

import numpy as np

from prism.architectures.parameters import ALL, Parameters
from prism.architectures.rotation import Rotation
from prism.graph import Tensor, ops


@dataclass(frozen=True)
class Config:
    """The settings of a decoder-only transformer."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    norm_eps: float
    vocabulary: int
    rope: ops.Rope


@dataclass(frozen=True)
class Layer:
    """The weights under one prefix, and the blocks that use them."""

    parameters: Parameters
    config: Config
    rotation: Rotation
    index: int = 0
    prefix: str = ""

    def block(self, index: int) -> "Layer":
        return replace(self, index=index, prefix=f"blk.{index}.")

    def embed(self, tokens: Tensor, name: str) -> Tensor:
        name = f"{self.prefix}{name}.weight"
        table = self.parameters.matrix(name, self.config.vocabulary, self.config.width)
        return self.rotation.restore(name, ops.lookup(tokens, table))

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        weight = self.parameters.vector(f"{self.prefix}{name}.weight", x.width)
        return ops.multiply(ops.normalise(x, ops.Norm.RMS, self.config.norm_eps), weight)

    def linear(
        self, x: Tensor, name: str, rows: int, part: slice = ALL, tied_to: str | None = None
    ) -> Tensor:
        """A matmul by `part` of a weight's rows, then the scale and the bias if there are any."""
        name, parameters = self.prefix + name, self.parameters
        source = tied_to if tied_to and f"{name}.weight" not in parameters else name
        weight = parameters.matrix(f"{source}.weight", rows, x.width, part)
        y = ops.matmul(self.rotation.input_for(weight.name, x), weight)
        if f"{name}.scale" in parameters:
            scale = parameters.values(f"{name}.scale", 1)
            y = ops.multiply(y, ops.constant(np.repeat(scale, y.width)))
        if f"{name}.bias" in parameters:
            y = ops.add(y, parameters.vector(f"{name}.bias", rows, part))
        return y

    def project_heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, width], from three weights or one."""
        config = self.config
        heads = config.heads, config.kv_heads, config.kv_heads
        widths = config.key_width, config.key_width, config.value_width
        rows = [count * width for count, width in zip(heads, widths, strict=True)]
        if f"{self.prefix}attn_qkv.weight" in self.parameters:
            parts = starmap(slice, pairwise(accumulate(rows, initial=0)))
            flat = [self.linear(x, "attn_qkv", sum(rows), part) for part in parts]
        else:
            flat = [self.linear(x, f"attn_{name}", n) for name, n in zip("qkv", rows, strict=True)]
        query, key, value = map(ops.split_heads, flat, heads)
        return query, key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Rope, causal attention and the output projection."""
        query, key = ops.rope(query, self.config.rope), ops.rope(key, self.config.rope)
        context = ops.attention(query, key, value, ops.Attention(self.index, query.width**-0.5))
        return self.linear(context, "attn_output", self.config.width)

    def swiglu(self, x: Tensor) -> Tensor:
        gate = self.linear(x, "ffn_gate", self.config.feed_forward)
        up = self.linear(x, "ffn_up", self.config.feed_forward)
        hidden = ops.multiply(ops.activate(gate, ops.Activation.SILU), up)
        return self.linear(hidden, "ffn_down", self.config.width)


@dataclass(frozen=True)
class Family:
    """What sets one architecture apart."""

    block: Callable[[Tensor, Layer], Tensor]
    """Adds one layer to the graph. It takes and gives [tokens, width]."""
    interleaved_rope: bool
