"""What the engine asks of a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from numpy.typing import NDArray

from prism.formats.fields import Floats
from prism.graph import Tensor

PAGE = 64
"""Positions in one page of attention state."""


class Page(Protocol):
    """The keys and values of every layer at `PAGE` positions.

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


class Program(Protocol[P]):
    """A graph, ready to run. One thread at a time may run it; any thread may interrupt."""

    def new_page(self) -> P: ...

    def run(self, spans: Sequence[Span[P]], inputs: Mapping[Tensor, NDArray[Any]]) -> list[Floats]:
        """One step. The outputs are valid until the next."""

    def interrupt(self) -> None:
        """End the running step soon. It raises `Interrupted`, and its positions are undefined."""

    def close(self) -> None: ...


class Interrupted(Exception):
    """A step was cut short."""
