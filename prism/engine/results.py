"""What generation gives back."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from prism.text.fragments import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens another request had already computed."""
    completion_tokens: int


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, best first."""


class _Said:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn to append to a conversation, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [_describe(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Piece(_Said):
    """The next part of a stream. Only the last has a finish reason and usage."""

    text: str
    """May be empty, while a character is incomplete or a stop string may be starting."""
    tokens: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Each comes whole, once it is known to be well formed."""
    logprobs: list[Logprob] | None = None
    """If asked for: one for each token."""
    prompt_logprobs: list[Logprob] | None = None
    """If asked for, on the first piece: one for each token of the prompt but its first."""


@dataclass(frozen=True)
class Completion(_Said):
    text: str
    tokens: list[int]
    """All that were generated, with any end token and those of a stop string."""
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None

    @classmethod
    def join(cls, pieces: Iterable[Piece]) -> "Completion":
        """The whole of a stream that has ended."""
        pieces = list(pieces)
        first, last = pieces[0], pieces[-1]
        if not (last.finish_reason and last.usage):
            raise ValueError("the stream has not ended")
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            last.finish_reason,
            last.usage,
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.tool_calls],
            None if last.logprobs is None else [x for p in pieces for x in p.logprobs or ()],
            first.prompt_logprobs,
        )


def _describe(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
