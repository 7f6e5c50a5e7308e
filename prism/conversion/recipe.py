"""How a model family says which tensors its checkpoints have, and what becomes of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from prism.formats.fields import Floats

Transform = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Rule:
    """The checkpoint's tensor `source`, of this shape, becomes the GGUF's `target`."""

    source: str
    target: str
    shape: tuple[int, ...]
    transform: Transform | None = None
    optional: bool = False


@dataclass(frozen=True)
class Recipe:
    """A tensor that no rule takes is refused, unless its name has one of the `ignored` endings."""

    vocabulary_size: int
    rules: list[Rule]
    computed: dict[str, Floats] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
