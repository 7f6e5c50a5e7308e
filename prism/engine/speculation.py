"""Adds to a step the drafts that are worth their cost, as both have been measured."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any

from prism.engine.drafts import Forced, History, Repeats, Source
from prism.engine.generation import MAX_DRAFT, Generation
from prism.engine.jobs import Job
from prism.engine.scheduler import Limits, Share

_HOPELESS = 0.04
"""No machine checks a token for so small a share of a step."""


class Costs:
    """How much longer a step takes with some drafted tokens than with none.

    Tiles make this uneven, so each count is measured by itself.
    """

    def __init__(self) -> None:
        self._jobs: Sequence[object] = []
        self._plain: deque[float] = deque(maxlen=3)
        self._samples: dict[tuple[int, int], deque[float]] = {}
        self._ratios: dict[tuple[int, int], float] = {}

    def ratio(self, sequences: int, drafted: int) -> float:
        """The first guess is hopeful, so that every count gets tried."""
        return self._ratios.get((sequences, drafted)) or 1 + drafted / (sequences + 11)

    def record(self, jobs: Sequence[object], drafted: int, seconds: float) -> None:
        if jobs != self._jobs:  # Other sequences have other lengths.
            self._jobs = jobs
            self._plain.clear()
        if not drafted:
            self._plain.append(seconds)
        elif self._plain:
            key = len(jobs), drafted
            samples = self._samples.setdefault(key, deque([self.ratio(*key)] * 2, maxlen=7))
            samples.append(max(seconds / median(self._plain), 1 + drafted / 100))
            self._ratios[key] = median(samples)


class Drafter:
    """The sources of drafts for one job."""

    def __init__(self, job: Generation, history: History) -> None:
        self._job, self._told = job, len(job.tokens)
        self._sources: list[Source] = [Repeats(job.tokens, history.text if job.use_cache else "")]
        if job.reply.constraint:
            self._sources.append(Forced(job.reply.constraint))

    def propose(self) -> list[tuple[int, float]]:
        """The best source's tokens, each with the chance that the draft is right so far."""
        job = self._job
        for token in job.tokens[self._told :]:
            for source in self._sources:
                source.accept(token)
        self._told = len(job.tokens)
        most = min(job.settings.draft or MAX_DRAFT, MAX_DRAFT)
        most = min(most, job.reply.max_tokens - job.generated - 1)
        drafts = (_compound(source.propose(most)) for source in self._sources)
        return max(drafts, key=lambda draft: sum(chance for _, chance in draft))


class Speculation:
    def __init__(self, limits: Limits) -> None:
        self._most = min(limits.tokens, limits.outputs)
        # A recurrence cannot keep part of a step, so what a draft got right may be read twice.
        self._rereading = 1.5 if limits.pauses else 1
        self._costs, self._history = Costs(), History()
        self._drafters: dict[Job[Any], Drafter] = {}

    def extend(self, shares: list[Share]) -> list[Share]:
        """Takes the likeliest guesses, as many as give the most tokens for the step's time."""
        self._drop_finished()
        if not _only_decodes(shares):
            return shares
        guesses = [
            (chance, place, token)
            for place, share in enumerate(shares)
            for token, chance in self._propose(share.job)
        ]
        guesses.sort(key=lambda guess: -guess[0])
        sequences, taken = len(shares), 0
        expected = best = float(sequences)
        for count, (chance, _, _) in enumerate(guesses[: self._most - sequences], start=1):
            expected += chance
            extra = self._rereading * (self._costs.ratio(sequences, count) - 1)
            if (rate := expected / (1 + extra)) > best:
                best, taken = rate, count
        drafts: list[list[int]] = [[] for _ in shares]
        for _, place, token in guesses[:taken]:
            drafts[place].append(token)
        return [share._replace(draft=draft) for share, draft in zip(shares, drafts, strict=True)]

    def record(self, shares: list[Share], seconds: float) -> None:
        if _only_decodes(shares):
            drafted = sum(len(share.draft) for share in shares)
            self._costs.record([share.job for share in shares], drafted, seconds)

    def _propose(self, job: Job[Any]) -> list[tuple[int, float]]:
        assert isinstance(job, Generation)
        if job.settings.draft == 0:
            return []
        if job not in self._drafters:
            self._drafters[job] = Drafter(job, self._history)
        return self._drafters[job].propose()

    def _drop_finished(self) -> None:
        for job in [job for job in self._drafters if not job.live]:
            del self._drafters[job]
            if job.use_cache:
                self._history.add(job.tokens)


def _only_decodes(shares: list[Share]) -> bool:
    """A step with more to read is bound by arithmetic, so a guess would cost a whole token."""
    return all(share.tokens == share.outputs == 1 and share.job.is_decoding for share in shares)


def _compound(guesses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    draft, so_far = [], 1.0
    for token, chance in guesses:
        if (so_far := so_far * chance) < _HOPELESS:
            break
        draft.append((token, so_far))
    return draft
