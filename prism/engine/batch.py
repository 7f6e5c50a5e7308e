"""The jobs that a model is working on, advanced a step at a time. No thread appears here."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import Interrupted, Needs, P, Program
from prism.engine.jobs import Embedding, Job
from prism.engine.memory import Memory
from prism.engine.prefixes import Prefixes
from prism.engine.scheduler import Share, may_join, plan_step
from prism.formats.fields import Floats


class Batch(Generic[P]):
    """Owns its decoder and its program. An error ends the jobs that it concerns, and no others."""

    def __init__(self, decoder: Decoder, program: Program[P]) -> None:
        self.waiting: deque[Job[Any]] = deque()
        self._running: dict[Job[Any], Memory[P]] = {}
        self._decoder, self._program = decoder, program
        self._needs = Needs.of(decoder.graph)
        self._prefixes = Prefixes(program, self._needs)
        outputs = decoder.output_rows.shape[0] if decoder.output_rows else 0
        self._limits = decoder.tokens.shape[0], outputs, decoder.is_encoder

    @property
    def idle(self) -> bool:
        return not (self._running or self.waiting)

    def step(self) -> None:
        self._retire()
        self._admit()
        if shares := plan_step([job for job in self._running if job.live], *self._limits):
            # An interrupted step counts for nothing, so a job that is still live runs it again.
            with _failing(*(share.job for share in shares)), suppress(Interrupted):
                self._deliver(shares, self._compute(shares))

    def interrupt(self, force: bool = False) -> None:
        """Cut the step short, if no job still wants it. Any thread may call this."""
        running = self._running.copy()
        if force or (running and all(job.cancelled for job in running)):
            self._program.interrupt()

    def close(self, error: BaseException) -> None:
        for job in (*self._running, *self.waiting):
            job.finish(error)
        self._running.clear()
        self._program.close()
        self._decoder.close()

    def _retire(self) -> None:
        for job in [job for job in self._running if not job.live]:
            memory = self._running.pop(job)
            if job.use_cache and job.computed:
                self._prefixes.keep(job.tokens[: job.computed], memory)

    def _admit(self) -> None:
        while self.waiting and may_join(self.waiting[0], len(self._running)):
            job = self.waiting.popleft()
            if job.live:
                with _failing(job):
                    known = job.tokens[: job.first_output] if job.use_cache else []
                    job.cached, self._running[job] = self._prefixes.find(known)
                    job.computed = job.cached

    def _compute(self, shares: list[Share]) -> list[Floats]:
        spans, ids, output_rows = [], list[int](), list[int]()
        for job, tokens, outputs in shares:
            spans.append(self._running[job].span(tokens))
            ids += job.tokens[job.computed : job.computed + tokens]
            output_rows += range(len(ids) - outputs, len(ids))
        decoder = self._decoder
        inputs = {decoder.tokens: ids}
        if decoder.output_rows:
            inputs[decoder.output_rows] = output_rows
        if decoder.positions:
            inputs[decoder.positions] = [x.start + i for x in spans for i in range(x.count)]
        try:
            return self._program.run(spans, {x: np.array(inputs[x], np.int32) for x in inputs})
        except Exception:
            if self._needs.recurrent:  # It was changed in place, so no position is left to go from.
                for job, _, _ in shares:
                    job.restart()
                    self._running[job] = Memory(self._program, self._needs)
            raise

    def _deliver(self, shares: list[Share], results: list[Floats]) -> None:
        logits, states = results[0], results[-1]
        for job, tokens, outputs in shares:
            self._running[job].advance(tokens)
            job.computed += tokens
            if len(rows := states[:tokens] if isinstance(job, Embedding) else logits[:outputs]):
                with _failing(job):
                    job.accept(rows)
            logits, states = logits[outputs:], states[tokens:]


@contextmanager
def _failing(*jobs: Job[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.finish(error)
