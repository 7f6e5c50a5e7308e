"""The work that the engine does for a caller. Each job is one sequence of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from traceback import clear_frames
from typing import Generic, TypeVar

import numpy as np

from prism.engine.pooling import pool
from prism.engine.sampling import require_finite
from prism.errors import PrismError
from prism.formats.fields import Floats

Result = TypeVar("Result")


def detached(error: Exception) -> Exception:
    """Or the engine's frames, and the pages in them, would live as long as a caller keeps it."""
    clear_frames(error.__traceback__)
    return error.with_traceback(None) if isinstance(error, PrismError) else error


class Job(ABC, Generic[Result]):
    """Only the engine's thread changes a job. Its caller reads `outbox`, and may cancel."""

    landmarks: Sequence[int] = ()
    """Positions where a later prompt is likely to depart from this one."""
    candidates = 0
    """If set, only so many of the highest logits in a row matter."""

    def __init__(self, tokens: list[int], first_output: int, use_cache: bool) -> None:
        self.tokens = tokens
        self.first_output = first_output
        """Logits are wanted from this position on."""
        self.use_cache = use_cache
        self.computed = 0
        """Positions that every layer has finished."""
        self.snapshots: Sequence[int] = ()
        """Positions, in order, whose state is kept as the job passes them."""
        self.finished = self.cancelled = False
        self.outbox: SimpleQueue[Result | BaseException | None] = SimpleQueue()
        """Results, and at their end an error or None."""
        self.wake: Callable[[], object] = lambda: None
        """Tells a caller who cannot block on the outbox that it holds more."""

    @property
    def live(self) -> bool:
        return not (self.finished or self.cancelled)

    @property
    def is_decoding(self) -> bool:
        return False

    @abstractmethod
    def accept(self, rows: Floats, start: int, draft: Sequence[int] = (), /) -> None:
        """Takes the model's outputs from position `start` on. The last are those of a draft."""

    def skip(self, count: int) -> None:
        """Another job has computed the first positions."""
        self.computed = count

    def restart(self) -> None:
        """Read the sequence again from its start, but take no output twice."""
        self.first_output, self.computed = max(self.first_output, self.computed), 0

    def finish(self, error: BaseException | None = None) -> None:
        self.finished = True
        self.outbox.put(error)
        self.wake()


class Scoring(Job[Floats]):
    """The logits of every position from `first` on."""

    def __init__(self, tokens: list[int], first: int, vocabulary: int) -> None:
        super().__init__(tokens, first_output=first, use_cache=False)
        self._first = first
        self._logits = np.empty((len(tokens) - first, vocabulary), np.float32)

    def accept(self, logits: Floats, start: int, draft: Sequence[int] = ()) -> None:
        require_finite(logits)
        self._logits[start - self._first :][: len(logits)] = logits
        if start + len(logits) == len(self.tokens):
            self.outbox.put(self._logits)
            self.finish()


class Embedding(Job[Floats]):
    """Takes the final state of every token, and no logits."""

    def __init__(self, tokens: list[int], pooling: str, normalize: bool) -> None:
        super().__init__(tokens, first_output=len(tokens), use_cache=False)
        self._pooling, self._normalize = pooling, normalize
        self._parts: list[Floats] = []

    def accept(self, states: Floats, start: int, draft: Sequence[int] = ()) -> None:
        if start + len(states) < len(self.tokens):
            self._parts.append(states.copy())
            return
        # Pooling it all at once keeps the result independent of how steps cut the text.
        states, self._parts = np.concatenate([*self._parts, states]), []
        self.outbox.put(pool(states, self._pooling, self._normalize))
        self.finish()

    def restart(self) -> None:
        super().restart()
        self._parts = []
