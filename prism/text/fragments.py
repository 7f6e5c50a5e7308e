"""The parts of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class Fragment(NamedTuple):
    """What some tokens add to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


class Reader(Protocol):
    """Turns the tokens of one reply into its parts. Never given an end token."""

    @property
    def stopped(self) -> bool:
        """Whether it has met a stop string."""

    def push(self, token: int) -> Fragment: ...

    def finish(self) -> Fragment:
        """All that was held back. It may set `stopped`."""
