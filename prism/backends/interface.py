"""What the engine asks of a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, Protocol, Self, TypeVar

from numpy.typing import NDArray

from prism.formats.fields import Floats
from prism.graph import Graph, Tensor, ops

PAGE = 64
"""Positions in one page of attention state."""


class Store(Enum):
    """The kinds of memory that a sequence has."""

    FULL = "full"
    """Pages for the layers that see every position."""
    WINDOW = "window"
    """Pages for the layers with a window. Those that it has passed can go."""
    RECURRENT = "recurrent"
    """One page, for all convolutions and recurrences. It holds only the latest position."""


class Page(Protocol):
    """What all layers of one kind remember, of `PAGE` positions.

    Sequences with a common prefix share a page by holding the same object, and its memory goes
    when the last of them lets go.
    """

    def copy(self) -> Self: ...


P = TypeVar("P", bound=Page)


@dataclass(frozen=True)
class Span(Generic[P]):
    """The tokens of one sequence in a step. They take the next `count` rows."""

    start: int
    count: int
    pages: Sequence[P]
    """From position 0 up to the span's end. No other span may write to the same page."""
    window_pages: Sequence[P | None] = ()
    """Likewise, if the graph has windows. A page that no token of the span sees may be None."""
    recurrent: P | None = None
    """If the graph needs it: as the previous position left it, or anything at position 0."""


@dataclass(frozen=True)
class Room:
    """The memory of one device that is left for pages. The engine never holds more."""

    device: str
    nbytes: int
    page_bytes: Mapping[Store, int]
    taken: int = 0
    """What the program holds there besides."""

    def size(self, pages: Mapping[Store, int]) -> int:
        return sum(self.page_bytes[store] * count for store, count in pages.items())


class Program(Protocol[P]):
    """A graph, ready to run. One thread at a time may run it; any thread may interrupt."""

    @property
    def rooms(self) -> Sequence[Room]:
        """The host's first."""

    def new_page(self, store: Store = Store.FULL) -> P: ...

    def run(
        self, spans: Sequence[Span[P]], inputs: Mapping[Tensor, NDArray[Any]], best: int = 0
    ) -> list[Floats]:
        """One step. The outputs are valid until the next, and the caller may overwrite them.

        If `best` is set, only that many of the highest values in each row of the first output
        matter, and the others may be given as -inf. NaN is highest, and a lower index wins a tie.
        """

    def interrupt(self) -> None:
        """End the running step soon. It raises `Interrupted`.

        Its positions are then undefined, and so are its recurrent pages.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Needs:
    """The memory that a graph's sequences need, beside their full pages."""

    window: int
    """The longest, or 0."""
    recurrent: bool
    step: int
    """The most tokens in one."""

    @classmethod
    def of(cls, graph: Graph) -> Self:
        every = [node.op for node in graph.nodes]
        window = max((op.window for op in every if isinstance(op, ops.Attention)), default=0)
        recurrent = any(isinstance(op, ops.Convolve | ops.Recur) for op in every)
        step = max((x.shape[0] for x in graph.leaves if x.is_input), default=0)
        return cls(window, recurrent, step)

    def pages(self, tokens: int) -> dict[Store, int]:
        """The most that a sequence of this length holds, with one of each kind being copied."""
        full = -(-tokens // PAGE) + 1
        window = min(full, (self.window + self.step) // PAGE + 3) if self.window else 0
        return {Store.FULL: full, Store.WINDOW: window, Store.RECURRENT: 2 * self.recurrent}


class Interrupted(Exception):
    """A step was cut short."""
