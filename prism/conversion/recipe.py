"""How a model family says which tensors its checkpoints have, and what becomes of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import GGUFWriter
from numpy.typing import NDArray

from prism.conversion.checkpoint import size
from prism.formats.fields import Floats
from prism.gguf import Metadata

Transform = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Rule:
    """The checkpoint's module `source` becomes the GGUF's `target`, with a weight of this shape."""

    source: str
    target: str
    shape: tuple[int, ...]
    transform: Transform | None = None
    biased: bool = False
    transposed: bool = False
    optional: bool = False

    def tensors(self) -> Iterator["Rule"]:
        """A rule for the weight, and one for any bias, under their full names."""
        shapes = {"weight": self.shape} | ({"bias": self.shape[:1]} if self.biased else {})
        for part, shape in shapes.items():
            source, target = f"{self.source}.{part}", f"{self.target}.{part}"
            yield replace(self, source=source, target=target, shape=shape)


@dataclass(frozen=True)
class Recipe:
    """A tensor that no rule takes is refused, unless it matches one of the `ignored` globs."""

    vocabulary_size: int
    rules: list[Rule]
    computed: dict[str, Floats] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()


def write_sizes(
    writer: GGUFWriter, vocabulary: int, context: int, width: int, hidden: int, heads: int
) -> None:
    """Write the sizes that every family has."""
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)


def write_layers(
    writer: GGUFWriter, config: Metadata, key: str, prefix: str, layer: list[Rule]
) -> list[Rule]:
    """Write the number of layers, which is the setting `key`, and repeat `layer` for each."""
    count = size(config, key, most=1 << 12)
    writer.add_block_count(count)
    return [
        replace(rule, source=f"{prefix}.{index}.{rule.source}", target=f"blk.{index}.{rule.target}")
        for index in range(count)
        for rule in layer
    ]
