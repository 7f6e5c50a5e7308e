"""Which jobs wait and which run, and the memory that each starts from and leaves behind."""

from collections import Counter, deque
from contextlib import suppress
from typing import Any, Generic

from prism.backends.interface import Needs, P, Program, Store
from prism.engine.jobs import Job, detached
from prism.engine.ledger import Ledger, NoRoom
from prism.engine.memory import Memory
from prism.engine.prefixes import Prefixes, common_length
from prism.engine.scheduler import may_join
from prism.errors import PrismError

WORTH_SHARING = 16
"""Fewer tokens than this are read again sooner than waited for, or given a snapshot."""


class Roster(Generic[P]):
    def __init__(self, program: Program[P], needs: Needs) -> None:
        self.waiting: deque[Job[Any]] = deque()
        self.running: dict[Job[Any], Memory[P]] = {}
        """In their order of arrival."""
        self.ledger, self._needs = Ledger(program), needs
        self._prefixes = Prefixes(self.ledger)
        self.ledger.reclaim = self._prefixes.evict
        self._followers: dict[Job[Any], tuple[Job[Any], int]] = {}
        """Each waits for another job to reach the end of the prefix that they share."""

    def update(self) -> list[Job[Any]]:
        """Lets jobs leave and join, and gives those that may take part in a step."""
        for job in [job for job in self.running if not job.live]:
            self._release(job)
        self.ledger.make_room()  # A grammar's index may have taken some.
        for job, (leader, common) in list(self._followers.items()):
            if leader not in self.running or leader.computed >= common:
                del self._followers[job]
                self._resume(job)
        while self.waiting and (not self.waiting[0].live or self._admits(self.waiting[0])):
            if (job := self.waiting.popleft()).live:
                self._resume(job)
        return [job for job in self.running if job not in self._followers]

    def advance(self, job: Job[Any], count: int, of: int) -> None:
        memory, start = self.running[job], job.computed
        memory.advance(count, of)
        job.computed = memory.length
        for position in job.snapshots:
            if start < position == memory.resumes_at(position):
                with suppress(NoRoom):
                    self._prefixes.keep(memory.fork(position), job.tokens)
        memory.forget()

    def send_back(self, job: Job[Any], spoilt: bool = False) -> None:
        """The job waits again, ahead of the others, and will read again what is lost by then."""
        if spoilt:
            self.running[job] = Memory(self.ledger, self._needs)
        self._release(job)
        job.restart()
        self.waiting.appendleft(job)

    def close(self, error: BaseException) -> None:
        for job in (*self.running, *self.waiting):
            job.finish(error)
        self.running.clear()
        self._prefixes.kept.clear()
        self.ledger.reclaim = lambda: False

    def _admits(self, job: Job[Any]) -> bool:
        """Replies are not reserved for, since most end long before they might."""
        if not may_join(job, len(self.running)):
            return False
        counts = Counter[Store]()
        for each in (*self.running, job):
            counts.update(self._needs.pages(len(each.tokens)))
        return not self.running or self.ledger.fits(counts)

    def _release(self, job: Job[Any]) -> None:
        memory = self.running.pop(job)
        self._followers.pop(job, None)
        if job.use_cache and memory.length:
            self._prefixes.keep(memory, job.tokens)

    def _resume(self, job: Job[Any]) -> None:
        """Starts a job from the longest prefix that is known, or soon will be."""
        self.running[job] = Memory(self.ledger, self._needs)
        if not job.use_cache:
            return
        wanted = job.tokens[: job.first_output]
        others = {
            other: common_length(other.tokens, wanted)
            for other in self.running
            if other.use_cache and other is not job and other not in self._followers
        }
        sources = {x: common_length(tokens, wanted) for x, tokens in self._prefixes.kept.items()}
        sources |= {self.running[other]: common for other, common in others.items()}
        start = max((x.resumes_at(common) for x, common in sources.items()), default=0)

        ahead = [(other, common) for other, common in others.items() if other.computed < common]
        leader, common = max(ahead, key=lambda pair: pair[1], default=(job, 0))
        if common >= start + WORTH_SHARING:
            self._followers[job] = leader, common
            self._mark(leader, common)
            return

        # Where this prompt departs from another, the next one is likely to as well.
        branch = max(sources.values(), default=0)
        self._mark(job, *job.landmarks, *[branch] * (branch >= start + WORTH_SHARING))
        if start:
            # The latest, so that a prefix which all share does not renew the oldest.
            source = next(x for x in reversed(sources) if x.resumes_at(sources[x]) == start)
            sources.clear()  # Or evicting one would free nothing.
            self._prefixes.touch(source)
            try:
                self.running[job] = source.fork(start)
            except NoRoom:
                return
            except PrismError as error:
                job.finish(detached(error))
                return
            job.skip(start)

    def _mark(self, job: Job[Any], *positions: int) -> None:
        """Full attention can resume anywhere, so it needs no snapshot."""
        if self._needs.window or self._needs.recurrent:
            job.snapshots = sorted({*job.snapshots, *positions})
