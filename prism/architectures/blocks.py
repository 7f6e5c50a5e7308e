"""The parts that model families share. A name such as "attn_q" is the start of a tensor's name."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from prism.architectures.parameters import Parameters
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
    index: int = 0
    prefix: str = ""

    def block(self, index: int) -> "Layer":
        return replace(self, index=index, prefix=f"blk.{index}.")

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        weight = self.parameters.vector(f"{self.prefix}{name}.weight", x.width)
        return ops.multiply(ops.normalise(x, ops.Norm.RMS, self.config.norm_eps), weight)

    def linear(self, x: Tensor, name: str, rows: int, tied_to: str | None = None) -> Tensor:
        """A matmul, then the scale and the bias if the file has them."""
        name, parameters = self.prefix + name, self.parameters
        source = tied_to if tied_to and f"{name}.weight" not in parameters else name
        y = ops.matmul(x, parameters.matrix(f"{source}.weight", rows, x.width))
        if f"{name}.scale" in parameters:
            y = ops.multiply(
                y, ops.constant(np.repeat(parameters.values(f"{name}.scale", 1), rows))
            )
        if f"{name}.bias" in parameters:
            y = ops.add(y, parameters.vector(f"{name}.bias", rows))
        return y

    def project_heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, width]."""

        def project(name: str, heads: int, width: int) -> Tensor:
            return ops.split_heads(self.linear(x, name, heads * width), heads)

        config = self.config
        return (
            project("attn_q", config.heads, config.key_width),
            project("attn_k", config.kv_heads, config.key_width),
            project("attn_v", config.kv_heads, config.value_width),
        )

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
