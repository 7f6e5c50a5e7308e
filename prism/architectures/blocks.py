"""The parts that model families share. A name such as "attn_q" is the start of a tensor's name."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from prism.architectures.lora import NO_ADAPTER, Adapter
from prism.architectures.parameters import ALL, Parameters
from prism.architectures.rotation import Rotation
from prism.errors import ModelError
from prism.graph import Tensor, ops
from prism.graph.ops import Activation

_MAX_HEAD_WIDTH = 4096


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    output_rows: Tensor


class Outputs(NamedTuple):
    hidden: Tensor
    """Each token's final state, after the last norm."""
    logits: Tensor | None


@dataclass(frozen=True)
class Layer:
    """The settings and weights of one layer, or of the whole model, and blocks that use them."""

    parameters: Parameters
    rotation: Rotation
    inputs: Inputs
    context: int
    adapter: Adapter = NO_ADAPTER
    cache_bits: int = 16
    index: int = 0
    prefix: str = ""

    def layers(self) -> Iterator["Layer"]:
        """Blocks that only draft further tokens come last in a file, and are left out."""
        stored = self.count("block_count")
        running = stored - self.parameters.whole("nextn_predict_layers")
        if not 0 < running <= stored:
            raise ModelError(f"{running} of the model's {stored} layers cannot be run")
        for index in range(running):
            yield replace(self, index=index, prefix=f"blk.{index}.")
        for index in range(running, min(stored, 2 * running + 8)):
            self.parameters.skip(f"blk.{index}.")

    def count(self, name: str, default: int | None = None) -> int:
        return self.parameters.count(name, default, self.index)

    def has(self, name: str) -> bool:
        return f"{self.prefix}{name}" in self.parameters

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    @property
    def vocabulary(self) -> int:
        return self.parameters.shape("token_embd.weight")[0]

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        kv_heads = self.count("attention.head_count_kv", self.heads)
        if self.heads % kv_heads:
            raise ModelError(f"{self.heads} heads cannot share {kv_heads} key and value heads")
        return kv_heads

    def head_width(self, setting: str = "key_length") -> int:
        width = self.count(f"attention.{setting}", self.width // self.heads)
        if width > _MAX_HEAD_WIDTH:
            raise ModelError(f"heads of {width} dimensions pass the limit of {_MAX_HEAD_WIDTH}")
        return width

    def window(self, period: int = 0, default: int = 0) -> int:
        """This layer's window, or 0. A file flags each layer, or every `period`th has none."""
        parameters, pattern = self.parameters, "attention.sliding_window_pattern"
        stored = parameters.metadata.get(parameters.key(pattern))
        if isinstance(stored, np.ndarray):
            windowed = bool(parameters.whole(pattern, self.index))
        else:
            period = period if stored is None else parameters.whole(pattern)
            windowed = not period or (self.index + 1) % period != 0
        if windowed and (default or parameters.whole("attention.sliding_window", self.index)):
            return min(self.count("attention.sliding_window", default), self.context)
        return 0

    def scalar(self, name: str) -> float:
        return float(self.parameters.values(self.prefix + name, 1)[0])

    def vector(self, name: str, width: int) -> Tensor:
        return self.parameters.vector(self.prefix + name, width)

    def embed(self, name: str = "token_embd", width: int | None = None) -> Tensor:
        table = self.parameters.matrix(f"{name}.weight", self.vocabulary, width or self.width)
        rows = self.rotation.restore(table.name, ops.lookup(self.inputs.tokens, table))
        return self.adapter.adapt_rows(rows, table, self.inputs.tokens)

    def embed_positions(self) -> Tensor:
        learnt = self.parameters.shape("position_embd.weight")[0]
        if self.context > learnt:
            raise ModelError(
                f"this model has learnt {learnt} positions, too few for a context of {self.context}"
            )
        table = self.parameters.matrix("position_embd.weight", learnt, self.width)
        return ops.lookup(self.inputs.positions, table)

    def logits(self, hidden: Tensor) -> Tensor:
        rows = ops.select(self.inputs.output_rows, hidden)
        return self.linear(rows, "output", self.vocabulary, is_head=True)

    def rms_norm(self, x: Tensor, name: str | None = None) -> Tensor:
        x = ops.normalise(x, ops.Norm.RMS, self.parameters.real("attention.layer_norm_rms_epsilon"))
        return ops.multiply(x, self.vector(f"{name}.weight", x.width)) if name else x

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        x = ops.normalise(x, ops.Norm.LAYER, self.parameters.real("attention.layer_norm_epsilon"))
        x = ops.multiply(x, self.vector(f"{name}.weight", x.width))
        return ops.add(x, self.vector(f"{name}.bias", x.width))

    def linear(
        self,
        x: Tensor,
        name: str,
        rows: int,
        part: slice = ALL,
        is_head: bool = False,
        scaled: bool = True,
    ) -> Tensor:
        """A matmul by `part` of a weight's rows, then any scale, adapter and bias.

        A head may be tied to the embedding. Its input has outliers, and errors reach the logits.
        """
        source = "token_embd" if is_head and not self.has(f"{name}.weight") else name
        weight = self.parameters.matrix(f"{self.prefix}{source}.weight", rows, x.width, part=part)
        y = ops.matmul(self.rotation.input_for(weight.name, x), weight, precise=is_head)
        if scaled and self.has(f"{name}.scale"):
            y = ops.scale(y, self.scalar(f"{name}.scale"))
        y = self.adapter.adapt_product(y, weight.name, x, rows, part)
        if self.has(f"{name}.bias"):
            y = ops.add(y, self.parameters.vector(f"{self.prefix}{name}.bias", rows, part))
        return y

    def linears(self, x: Tensor, stacked: str, rows: dict[str, int]) -> list[Tensor]:
        """Several projections of x, from their own weights or from one that stacks them."""
        if not self.has(f"{stacked}.weight"):
            return [self.linear(x, name, count) for name, count in rows.items()]
        parts = starmap(slice, pairwise(accumulate(rows.values(), initial=0)))
        return [self.linear(x, stacked, sum(rows.values()), part) for part in parts]

    def project_heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, width]."""
        heads, kv_heads = self.heads, self.kv_heads
        rows = {
            "attn_q": heads * self.head_width(),
            "attn_k": kv_heads * self.head_width(),
            "attn_v": kv_heads * self.head_width("value_length"),
        }
        flat = self.linears(x, "attn_qkv", rows)
        query, key, value = map(ops.split_heads, flat, (heads, kv_heads, kv_heads))
        return query, key, value

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rope: ops.Rope | None,
        scale: float | None = None,
        window: int = 0,
        softcap: float = 0.0,
        causal: bool = True,
        sinks: Tensor | None = None,
        store: int | None = None,
    ) -> Tensor:
        """Rope, attention and the output projection. `store` is the layer that made the keys."""
        if rope:
            query, key = ops.rope(query, rope), ops.rope(key, rope)
        store = self.index if store is None else store
        scale = scale or query.width**-0.5
        op = ops.Attention(store, scale, window, softcap, causal, self.cache_bits)
        return self.linear(ops.attention(query, key, value, op, sinks), "attn_output", self.width)

    def gated(
        self, x: Tensor, function: Activation = Activation.SILU, suffix: str = "", rows: int = 0
    ) -> Tensor:
        """The usual feed-forward block: down(function(gate(x)) * up(x))."""
        rows = rows or self.count("feed_forward_length")
        gate, up = (self.linear(x, f"ffn_{name}{suffix}", rows) for name in ("gate", "up"))
        hidden = ops.multiply(ops.activate(gate, function), up)
        return self.linear(hidden, f"ffn_down{suffix}", x.width)

    def ungated(self, x: Tensor) -> Tensor:
        """The older feed-forward block: down(gelu(up(x)))."""
        up = self.linear(x, "ffn_up", self.count("feed_forward_length"))
        return self.linear(ops.activate(up, Activation.GELU), "ffn_down", x.width)
