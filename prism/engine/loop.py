"""One thread per model runs the steps. Jobs join and leave between them."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import PAGE, Interrupted, P, Program, Span
from prism.engine.jobs import Job
from prism.engine.prefixes import Prefixes
from prism.engine.scheduler import MAX_RUNNING, Share, plan_step
from prism.errors import PrismError


class Engine(Generic[P]):
    def __init__(self, decoder: Decoder, program: Program[P]) -> None:
        self._decoder, self._program = decoder, program
        self._prefixes = Prefixes[P]()
        self._waiting: deque[Job[Any]] = deque()
        self._running: list[Job[Any]] = []
        self._changed = threading.Condition()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="prism-engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, jobs: Sequence[Job[Any]]) -> Iterator[None]:
        """Queues the jobs. Any that are unfinished when the caller leaves are cancelled."""
        if os.getpid() != self._process:
            raise PrismError(
                "a model does not survive fork: load it in the child, or use the spawn start method"
            )
        try:
            with self._changed:
                if self._closed:
                    raise PrismError("the model is closed")
                self._waiting.extend(jobs)
                self._changed.notify()
            yield
        finally:
            for job in jobs:
                job.cancelled = not job.finished
            if (running := self._running) and all(job.cancelled for job in running):
                self._program.interrupt()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._program.interrupt()
            self._thread.join(timeout=0.02)

    def _serve(self) -> None:
        limits = self._decoder.tokens.shape[0], self._decoder.output_rows.shape[0]
        while self._admit():
            self._step(plan_step(self._running, *limits))
            self._retire()
        for job in (*self._running, *self._waiting):
            job.finish(PrismError("the model is closed"))
        self._running = []
        self._prefixes.clear()
        self._program.close()

    def _admit(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._running or self._waiting)
            while self._waiting and len(self._running) < MAX_RUNNING:
                self._running.append(self._waiting.popleft())
            return not self._closed

    def _retire(self) -> None:
        for job in self._running:
            if job.finished or job.cancelled:
                if job.use_cache and job.computed:
                    self._prefixes.keep(job.tokens[: job.computed], job.pages)
                job.pages = []
        self._running = [job for job in self._running if job.pages or _is_live(job)]

    def _step(self, shares: list[Share]) -> None:
        shares = [share for share in shares if _is_live(share.job)]
        try:
            if not shares or self._reuse_prefixes(shares):
                return
            logits = self._compute(shares)
        except Interrupted:
            return  # Nothing was counted as computed, so any job that is still live runs again.
        except Exception as error:
            for share in shares:
                share.job.finish(error)
            return
        for job, tokens, outputs in shares:
            job.computed += tokens
            own, logits = logits[:outputs], logits[outputs:]
            try:
                if outputs:
                    job.accept(own)
            except Exception as error:
                job.finish(error)

    def _reuse_prefixes(self, shares: list[Share]) -> bool:
        """Whether any new job skipped ahead, so that the step must be planned again."""
        fresh = [job for job, _, _ in shares if job.use_cache and not job.pages]
        for job in fresh:
            job.computed, job.pages = self._prefixes.find(job.tokens[: job.first_output])
            job.cached = job.computed
        return any(job.cached for job in fresh)

    def _compute(self, shares: list[Share]) -> Any:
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


def _is_live(job: Job[Any]) -> bool:
    return not (job.finished or job.cancelled)
