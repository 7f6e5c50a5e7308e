"""The jobs that a model is working on, advanced a step at a time. No thread appears here."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import PAGE, Interrupted, P, Program, Span
from prism.engine.jobs import Job
from prism.engine.prefixes import Prefixes
from prism.engine.scheduler import MAX_RUNNING, Share, plan_step
from prism.formats.fields import Floats


class Batch(Generic[P]):
    """Owns its decoder and its program. An error ends the jobs that it concerns, and no others."""

    def __init__(self, decoder: Decoder, program: Program[P]) -> None:
        self.waiting: deque[Job[Any]] = deque()
        self._running: list[Job[Any]] = []
        self._decoder, self._program = decoder, program
        self._prefixes = Prefixes[P]()

    @property
    def idle(self) -> bool:
        return not (self._running or self.waiting)

    def step(self) -> None:
        self._retire()
        self._admit()
        limits = self._decoder.tokens.shape[0], self._decoder.output_rows.shape[0]
        if shares := plan_step([job for job in self._running if job.live], *limits):
            # An interrupted step counts for nothing, so a job that is still live runs it again.
            with _failing(*(share.job for share in shares)), suppress(Interrupted):
                _deliver(shares, self._compute(shares))

    def interrupt(self, force: bool = False) -> None:
        """Cut the step short, if no job still wants it. Any thread may call this."""
        running = self._running
        if force or (running and all(job.cancelled for job in running)):
            self._program.interrupt()

    def close(self, error: BaseException) -> None:
        for job in (*self._running, *self.waiting):
            job.pages = []
            job.finish(error)
        self._program.close()
        self._decoder.close()

    def _retire(self) -> None:
        running = []
        for job in self._running:
            if job.live:
                running.append(job)
                continue
            if job.use_cache and job.computed:
                self._prefixes.keep(job.tokens[: job.computed], job.pages)
            job.pages = []
        self._running = running

    def _admit(self) -> None:
        while self.waiting and len(self._running) < MAX_RUNNING:
            job = self.waiting.popleft()
            if job.live:
                self._running.append(job)
                with _failing(job):
                    known = job.tokens[: job.first_output] if job.use_cache else []
                    job.cached, job.pages = self._prefixes.find(known)
                    job.computed = job.cached

    def _compute(self, shares: list[Share]) -> Floats:
        spans, ids, output_rows = [], list[int](), list[int]()
        for job, tokens, outputs in shares:
            end = job.computed + tokens
            while PAGE * len(job.pages) < end:
                job.pages.append(self._program.new_page())
            spans.append(Span(job.computed, tokens, job.pages))
            ids += job.tokens[job.computed : end]
            output_rows += range(len(ids) - outputs, len(ids))
        inputs = {
            self._decoder.tokens: np.array(ids, np.int32),
            self._decoder.output_rows: np.array(output_rows, np.int32),
        }
        return self._program.run(spans, inputs)[0]


def _deliver(shares: list[Share], logits: Floats) -> None:
    for job, tokens, outputs in shares:
        job.computed += tokens
        if outputs:
            with _failing(job):
                job.accept(logits[:outputs])
        logits = logits[outputs:]


@contextmanager
def _failing(*jobs: Job[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.finish(error)
