"""Tensors, the nodes that compute them, and graphs of those. No device appears here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

from prism.errors import PrismError
from prism.formats import F32, ElementType
from prism.formats.fields import Bytes

I32 = ElementType("I32", 1, 4)


class GraphError(PrismError):
    """A graph is malformed, or cannot be placed in memory."""


class Rows(Enum):
    """What a tensor's first axis counts. A step that has fewer uses the first rows."""

    TOKENS = "tokens"
    OUTPUTS = "outputs"


class Op:
    """What a node computes. Subclasses hold the settings; backends supply the arithmetic."""

    def overwrites(self, slot: int) -> bool:
        """Whether the first result may take the place of the source in this slot."""
        return False


@dataclass(frozen=True)
class View(Op):
    """The result is the bytes of the source's root, from `offset` on."""

    offset: int = 0


@dataclass(eq=False, repr=False)
class Tensor:
    """A row-major array. A tensor with `data` is a weight: it has its memory already."""

    shape: tuple[int, ...]
    type: ElementType = F32
    name: str = ""
    rows: Rows = Rows.TOKENS
    is_input: bool = False
    data: Bytes | None = None
    strides: tuple[int, ...] = ()
    """Bytes between neighbours on each axis (blocks, on the last). Only views need to give it."""
    node: Node | None = field(default=None, init=False)
    root: Tensor = field(init=False)
    """The tensor that owns the bytes: itself, unless this is a view."""
    offset: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not self.shape or min(self.shape) < 0 or self.width % self.type.weights:
            raise GraphError(f"{self.shape} is not a valid shape for type {self.type}")
        self.root = self
        if not self.strides:
            extents = (*self.shape[1:-1], self.type.row_bytes(self.width))
            outer = (math.prod(extents[axis:]) for axis in range(len(self.shape) - 1))
            self.strides = (*outer, self.type.size)

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        """From the first byte to the last."""
        counts = (*self.shape[:-1], self.width // self.type.weights)
        if 0 in counts:
            return 0
        spans = ((count - 1) * stride for count, stride in zip(counts, self.strides, strict=True))
        return sum(spans) + self.type.size

    def view(self, shape: Sequence[int], offset: int = 0, strides: Sequence[int] = ()) -> Tensor:
        """The same bytes from `offset` on, in another shape. It takes no memory."""
        result = Tensor(tuple(shape), self.type, rows=self.rows, strides=tuple(strides))
        Node(View(offset), (self,), (result,))
        result.root, result.offset = self.root, self.offset + offset
        return result

    def __repr__(self) -> str:
        return f"{self.name or 'tensor'}: {self.type}{list(self.shape)}"


@dataclass(eq=False)
class Node:
    """One use of an op. Making it marks it as the producer of its results."""

    op: Op
    sources: tuple[Tensor, ...]
    results: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        for result in self.results:
            result.node = self


class Graph:
    """All that some outputs depend on, ordered depth first with sources from left to right."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.outputs = tuple(outputs)
        self.nodes: list[Node] = []
        self.leaves: list[Tensor] = []
        seen: set[Node | Tensor] = set()
        # An explicit stack, since a deep model would pass Python's recursion limit.
        stack: list[tuple[Node | None, Iterator[Tensor]]] = [(None, iter(self.outputs))]
        while stack:
            node, sources = stack[-1]
            source = next(sources, None)
            if source is None:
                stack.pop()
                if node:
                    self.nodes.append(node)
            elif (source.node or source) not in seen:
                seen.add(source.node or source)
                if source.node:
                    stack.append((source.node, iter(source.node.sources)))
                else:
                    self.leaves.append(source)
