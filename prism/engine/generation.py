"""The job that samples tokens, and turns them into the pieces of a reply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from prism.engine.constraints import Constraint
from prism.engine.jobs import Job
from prism.engine.logprobs import Distribution
from prism.engine.options import Settings
from prism.engine.results import FinishReason, Logprob, Piece, Usage
from prism.engine.sampling import Sampler
from prism.formats.fields import Floats
from prism.text.fragments import Fragment, Reader

MAX_DRAFT = 31
_LANDMARK_SPACING = 512


@dataclass(frozen=True)
class Reply:
    """How a reply is framed."""

    reader: Reader
    end_tokens: Collection[int]
    max_tokens: int
    start: int
    """Where its header starts in the prompt. The next turn's prompt will share all before that."""
    constraint: Constraint | None = None


class Generation(Job[Piece]):
    def __init__(self, prompt: list[int], settings: Settings, reply: Reply, streamed: bool) -> None:
        """A job that is not `streamed` holds its pieces back, so its caller wakes only once."""
        scores_prompt = settings.prompt_logprobs is not None
        super().__init__(list(prompt), 0 if scores_prompt else len(prompt) - 1, settings.cache)
        self.settings, self.reply, self._streamed = settings, reply, streamed
        self._prompt_length, self._cached = len(prompt), 0
        # The first of these serves another question about the same long text.
        self.landmarks = (reply.start - 64) // _LANDMARK_SPACING * _LANDMARK_SPACING, reply.start
        self._sampler = Sampler(settings, reply.end_tokens if settings.ignore_eos else ())
        if not (scores_prompt or settings.logprobs is not None or reply.constraint):
            self.candidates = self._sampler.candidates
        self._prompt_logprobs: list[Logprob] | None = [] if scores_prompt else None
        self._held: list[Piece] = []
        self._has_called = False
        if not (reply.max_tokens or scores_prompt):
            self._end(Fragment(), [], [], "length")

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def is_decoding(self) -> bool:
        """After a wrong draft, a recurrence has its right part to read again."""
        return self.generated > 0 and len(self.tokens) - self.computed <= MAX_DRAFT + 1

    def skip(self, count: int) -> None:
        super().skip(count)
        self._cached = self._cached if self.generated else count

    def accept(self, logits: Floats, start: int, draft: Sequence[int] = ()) -> None:
        known = self.tokens[start + 1 : start + 1 + len(logits)]
        for row, token in zip(logits, known, strict=False):
            assert self._prompt_logprobs is not None
            self._prompt_logprobs.append(
                Distribution(row, self.settings.prompt_logprobs or 0).of(token)
            )
        # Each position is sampled as if there were no draft, so a draft changes only the speed.
        for row, guess in zip(logits[len(known) :], (*draft, None), strict=False):
            if not self.reply.max_tokens:
                self._end(Fragment(), [], [], "length")
            elif self._extend(row) != guess or self.finished:
                break
        self.first_output = min(start + len(logits), len(self.tokens) - 1)
        if self._streamed and not self.finished:
            self._send()
            self.wake()

    def _extend(self, logits: Floats) -> int:
        reply, top = self.reply, self.settings.logprobs
        distribution = None if top is None else Distribution(logits.copy(), top)
        if reply.constraint:
            reply.constraint.mask(logits)
        token = self._sampler.sample(logits, self.tokens)
        self.tokens.append(token)
        logprobs = [distribution.of(token)] if distribution else []
        if token in reply.end_tokens:
            self._end(Fragment(), [token], logprobs, "stop")
            return token
        if reply.constraint:
            reply.constraint.accept(token)
        fragment = reply.reader.push(token)
        if reply.reader.stopped or self.generated == reply.max_tokens:
            self._end(fragment, [token], logprobs, "length")
        else:
            self._hold(fragment, [token], logprobs)
        return token

    def _end(
        self, fragment: Fragment, tokens: list[int], logprobs: list[Logprob], reason: FinishReason
    ) -> None:
        reader = self.reply.reader
        if not reader.stopped:
            text, reasoning, calls = reader.finish()
            calls = [*fragment.tool_calls, *calls]
            fragment = Fragment(fragment.text + text, fragment.reasoning + reasoning, calls)
        if reader.stopped or reason == "stop":
            reason = "tool_calls" if self._has_called or fragment.tool_calls else "stop"
        usage = Usage(self._prompt_length, self._cached, self.generated)
        self._hold(fragment, tokens, logprobs, reason, usage)
        self._send()
        self.reply = replace(self.reply, constraint=None)  # A batch keeps its jobs until its end.
        self.finish()

    def _hold(
        self,
        fragment: Fragment,
        tokens: list[int],
        logprobs: list[Logprob],
        reason: FinishReason | None = None,
        usage: Usage | None = None,
    ) -> None:
        text, reasoning, calls = fragment
        asked = None if self.settings.logprobs is None else logprobs
        self._held.append(
            Piece(text, tokens, reason, usage, reasoning, [*calls], asked, self._prompt_logprobs)
        )
        self._has_called, self._prompt_logprobs = self._has_called or bool(calls), None

    def _send(self) -> None:
        for piece in self._held:
            self.outbox.put(piece)
        self._held.clear()
