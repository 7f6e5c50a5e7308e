"""What generation gives back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens an earlier request had already computed."""
    completion_tokens: int


@dataclass(frozen=True)
class Piece:
    """The next part of a stream. Only the last has a finish reason and usage."""

    text: str
    """May be empty, while a character is incomplete or a stop string may be starting."""
    tokens: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """All that were generated, with any end token and those of a stop string."""
    finish_reason: FinishReason
    usage: Usage

    @property
    def message(self) -> dict[str, str]:
        """The text as a turn to append to a conversation."""
        return {"role": "assistant", "content": self.text}


def join(pieces: Iterable[Piece]) -> Completion:
    pieces = list(pieces)
    last = pieces[-1]
    assert last.finish_reason
    assert last.usage
    tokens = [token for piece in pieces for token in piece.tokens]
    return Completion(
        "".join(piece.text for piece in pieces), tokens, last.finish_reason, last.usage
    )
