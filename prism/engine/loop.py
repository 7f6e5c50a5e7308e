"""One thread per model runs the steps. Jobs join and leave between them."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from prism.engine.batch import Batch
from prism.engine.jobs import Job, Result
from prism.errors import PrismError

_CLOSED = "the model is closed"


class Engine:
    """Takes no lock: the garbage collector may cancel or close at any line of any thread."""

    def __init__(self, batch: Batch[Any]) -> None:
        self._batch: Batch[Any] | None = batch
        self._inbox: SimpleQueue[Sequence[Job[Any]]] = SimpleQueue()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._serve, args=(batch,), name="prism-engine", daemon=True
        )
        self._thread.start()

    @contextmanager
    def running(self, jobs: Sequence[Job[Result]]) -> Iterator[list[Iterator[Result]]]:
        """Gives each job's results. Those unfinished when the caller leaves are cancelled."""
        self._require_open()
        try:
            self._inbox.put(jobs)
            yield [self._results(job) for job in jobs]
        finally:
            for job in jobs:
                job.cancelled = not job.finished
            self._interrupt(force=False)

    def close(self) -> None:
        self._closed = True
        self._inbox.put([])
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._interrupt(force=True)  # Repeated, since it misses a step that is about to start.
            self._thread.join(timeout=0.02)

    def _serve(self, batch: Batch[Any]) -> None:
        error = PrismError(_CLOSED)
        try:
            while not self._closed:
                if batch.idle or not self._inbox.empty():
                    batch.waiting.extend(self._inbox.get())
                else:
                    batch.step()
        except BaseException as cause:
            error = PrismError(f"{_CLOSED}, because its engine failed: {cause!r}")
            error.__cause__ = cause
        self._closed, self._batch = True, None
        batch.close(error)

    def _results(self, job: Job[Result]) -> Iterator[Result]:
        while True:
            try:
                # Not every system lets Ctrl-C end a wait that has no timeout.
                result = job.outbox.get(timeout=0.25)
            except Empty:
                self._require_open()
                continue
            if result is None:
                return
            if isinstance(result, BaseException):
                raise result
            yield result

    def _interrupt(self, force: bool) -> None:
        if batch := self._batch:
            batch.interrupt(force)

    def _require_open(self) -> None:
        if os.getpid() != self._process:
            raise PrismError(
                "a model does not survive fork: load it in the child, or use the spawn start method"
            )
        if self._closed:
            raise PrismError(_CLOSED)
