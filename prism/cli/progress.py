"""Shows slow stages on stderr."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from time import monotonic

from prism.cli.output import note

PATIENCE_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 5.0

Meter = Callable[[int, int], None]


class StageDisplay(ExitStack):
    """A progress callback. Each stage gets a line that stays, and under it a meter while it runs.

    A stage that announces itself before any work is done is shown at once. Any other, such as
    loading weights, is shown only if it turns out to be slow.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()  # Downloads report from several threads.
        self._stage, self._began = "", 0.0
        self._meter: Meter | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        with self._lock:
            if stage != self._stage:
                self.close()
                self._stage, self._began, self._meter = stage, monotonic(), None
            if not self._meter and (done == 0 or monotonic() - self._began > PATIENCE_SECONDS):
                note(stage)
                self._meter = self._bar() if sys.stderr.isatty() else _log()
            if self._meter:
                self._meter(done, total)

    def _bar(self) -> Meter:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
        )
        task = self.enter_context(bar).add_task("", total=None)
        return lambda done, total: bar.update(task, completed=done, total=total or None)


def _log() -> Meter:
    began = latest = monotonic()
    first: int | None = None

    def log(done: int, total: int) -> None:
        nonlocal latest, first
        first = done if first is None else first
        if monotonic() - latest > LOG_INTERVAL_SECONDS:
            latest = monotonic()
            line = f"  {done / total:.0%}" if total else f"  {done} done"
            if total and done > first:
                left = round((latest - began) * (total - done) / (done - first))
                line += f", {timedelta(seconds=left)} left"
            note(line)

    return log
