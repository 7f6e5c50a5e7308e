"""One thread per model runs the steps. Jobs join and leave between them."""

import os
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from prism.engine.batch import Batch
from prism.engine.jobs import Job, Result
from prism.errors import PrismError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Event

_CLOSED = "the model is closed"
_TICK = 0.025
"""Seconds. A woken event loop takes a core from the step, so faster tokens share one waking."""


class Engine:
    """Takes no lock: the garbage collector may cancel or close at any line of any thread."""

    def __init__(self, batch: Batch[Any]) -> None:
        self._batch: Batch[Any] | None = batch
        self._inbox: SimpleQueue[Sequence[Job[Any]]] = SimpleQueue()
        self._closed = False
        self._woken: dict[AbstractEventLoop, list[Event]] = {}
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._serve, args=(batch,), name="prism-engine", daemon=True
        )
        self._thread.start()

    @property
    def batch(self) -> Batch[Any]:
        self._require_open()
        if (batch := self._batch) is None:
            raise PrismError(_CLOSED)
        return batch

    @contextmanager
    def running(self, jobs: Sequence[Job[Any]]) -> Iterator[None]:
        """Jobs that are unfinished when the caller leaves are cancelled."""
        try:
            self._inbox.put(jobs)
            self._require_open()  # Second, so that a closing engine either sees them or is seen.
            yield
        finally:
            for job in jobs:
                job.cancelled = not job.finished
            self._interrupt(force=False)

    def results(self, job: Job[Result]) -> Iterator[Result]:
        while True:
            try:
                # Not every system lets Ctrl-C end a wait that has no timeout.
                result = job.outbox.get(timeout=0.25)
            except Empty:
                self._require_open()
                continue
            if result is None:
                return
            yield _unless_error(result)

    async def awaited_results(self, job: Job[Result]) -> AsyncIterator[Result]:
        import asyncio  # Slow to import, and already there if this runs.

        loop, more, woken_at = asyncio.get_running_loop(), asyncio.Event(), None

        def wake() -> None:
            nonlocal woken_at
            if (tick := monotonic() // _TICK) != woken_at or job.finished:
                woken_at = tick
                self._woken.setdefault(loop, []).append(more)

        job.wake = wake
        while True:
            if job.outbox.empty():
                await more.wait()
                more.clear()
            elif (result := job.outbox.get()) is None:
                return
            else:
                yield _unless_error(result)

    def close(self) -> None:
        self._closed = True
        self._inbox.put([])
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._interrupt(force=True)  # Repeated, since it misses a step that is about to start.
            self._thread.join(timeout=0.02)

    def _serve(self, batch: Batch[Any]) -> None:
        error, waiting = PrismError(_CLOSED), batch.roster.waiting
        try:
            while not self._closed:
                if batch.idle or not self._inbox.empty():
                    waiting.extend(self._inbox.get())
                else:
                    batch.step()
                    self._wake()
        except BaseException as cause:
            error = PrismError(f"{_CLOSED}, because its engine failed: {cause!r}")
            error.__cause__ = cause
        self._closed, self._batch = True, None
        while not self._inbox.empty():
            waiting.extend(self._inbox.get())
        batch.close(error)
        self._wake()

    def _wake(self) -> None:
        """One call for each event loop, since each call hands that loop the GIL."""
        while self._woken:
            loop, events = self._woken.popitem()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_set_all, events)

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


def _unless_error(result: Result | BaseException) -> Result:
    if isinstance(result, BaseException):
        raise result
    return result


def _set_all(events: "list[Event]") -> None:
    for event in events:
        event.set()
