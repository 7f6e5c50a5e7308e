"""The kinds of work that the engine does for a caller. Each is one sequence of tokens."""

from abc import ABC, abstractmethod
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np

from prism.engine.options import Settings
from prism.engine.pooling import pool
from prism.engine.results import FinishReason, Piece, Usage
from prism.engine.sampling import Sampler, require_finite
from prism.formats.fields import Floats
from prism.text import StopMatcher, Tokenizer

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """Only the engine's thread changes a job. Its caller reads `outbox`, and may cancel."""

    def __init__(self, tokens: list[int], first_output: int, use_cache: bool) -> None:
        self.tokens = tokens
        self.first_output = first_output
        """Logits are wanted from this position on."""
        self.use_cache = use_cache
        self.computed = 0
        """Positions that every layer has finished."""
        self.cached = 0
        self.finished = self.cancelled = False
        self.outbox: SimpleQueue[Result | BaseException | None] = SimpleQueue()
        """Results, and at their end an error or None."""

    @property
    def live(self) -> bool:
        return not (self.finished or self.cancelled)

    @abstractmethod
    def accept(self, rows: Floats, /) -> None:
        """Takes the model's outputs for the positions just before `computed`."""

    def restart(self) -> None:
        """Read the sequence again from its start, but take no output twice."""
        self.first_output = max(self.first_output, self.computed)
        self.computed = self.cached = 0

    def finish(self, error: BaseException | None = None) -> None:
        self.finished = True
        self.outbox.put(error)


class Scoring(Job[Floats]):
    """The logits of every position."""

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens, first_output=0, use_cache=False)
        self._logits = np.empty((len(tokens), vocabulary), np.float32)

    def accept(self, logits: Floats) -> None:
        require_finite(logits)
        self._logits[self.computed - len(logits) : self.computed] = logits
        if self.computed == len(self.tokens):
            self.outbox.put(self._logits)
            self.finish()


class Embedding(Job[Floats]):
    """Takes the final state of every token, and no logits."""

    def __init__(self, tokens: list[int], pooling: str, normalize: bool) -> None:
        super().__init__(tokens, first_output=len(tokens), use_cache=False)
        self._pooling, self._normalize = pooling, normalize
        self._parts: list[Floats] = []

    def accept(self, states: Floats) -> None:
        if self.computed < len(self.tokens):
            self._parts.append(states.copy())
            return
        # Pooling it all at once keeps the result independent of how steps cut the text.
        states, self._parts = np.concatenate([*self._parts, states]), []
        self.outbox.put(pool(states, self._pooling, self._normalize))
        self.finish()

    def restart(self) -> None:
        super().restart()
        self._parts = []


class Generation(Job[Piece]):
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        tokenizer: Tokenizer,
        context: int,
        continuation: bool,
        streamed: bool,
    ) -> None:
        """A job that is not `streamed` holds its pieces back, so its caller wakes only once."""
        super().__init__(list(prompt), first_output=len(prompt) - 1, use_cache=settings.cache)
        self._prompt_length, self._streamed = len(prompt), streamed
        room = context - len(prompt)
        self._limit = len(prompt) + (
            room if settings.max_tokens < 0 else min(settings.max_tokens, room)
        )
        self._end_tokens = tokenizer.end_tokens
        self._sampler = Sampler(settings, banned=self._end_tokens if settings.ignore_eos else ())
        self._decoder = tokenizer.decoder(continuation)
        self._stops = StopMatcher(settings.stop)
        self._held: list[Piece] = []
        if settings.max_tokens == 0:
            self._end("", [], "length")

    def accept(self, logits: Floats) -> None:
        token = self._sampler.sample(logits[0], self.tokens)
        self.tokens.append(token)
        if token in self._end_tokens:
            self._end("", [token], "stop")
            return
        text = self._stops.push(self._decoder.push(token))
        if self._stops.stopped or len(self.tokens) == self._limit:
            self._end(text, [token], "length")
        else:
            (self.outbox.put if self._streamed else self._held.append)(Piece(text, [token]))

    def _end(self, text: str, tokens: list[int], reason: FinishReason) -> None:
        if not self._stops.stopped:
            text += self._stops.push(self._decoder.finish())
            text += self._stops.finish()
        usage = Usage(self._prompt_length, self.cached, len(self.tokens) - self._prompt_length)
        last = Piece(text, tokens, "stop" if self._stops.stopped else reason, usage)
        for piece in (*self._held, last):
            self.outbox.put(piece)
        self.finish()
