"""A graph that runs wholly on the CPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from prism.backends.cpu.layout import whole
from prism.backends.cpu.machine import available_memory
from prism.backends.cpu.pages import CpuPage
from prism.backends.cpu.part import CpuPart
from prism.backends.cpu.profiler import Profile, StepRecord, summarise
from prism.backends.interface import Span
from prism.backends.ports import Ports
from prism.formats.fields import Bytes, Floats
from prism.graph import Graph, Tensor
from prism.progress import Progress, silent


class CpuProgram(CpuPart):
    def __init__(
        self,
        graph: Graph,
        context: int,
        threads: int,
        release: Callable[[Bytes], None] = lambda rows: None,
        progress: Progress = silent,
        repack: bool | None = None,
        memory_limit: int | None = None,
    ) -> None:
        # Packing will use some of what is free, and the footprint counts that.
        room = available_memory() if memory_limit is None else memory_limit
        work = whole(graph)
        super().__init__(work, context, threads, release, progress, repack)
        self.rooms = [self.footprint.room(room)]
        self._ports = Ports(graph, work.graph, work.binding)
        self._recorded: list[StepRecord] | None = None

    def run(
        self, spans: Sequence[Span[CpuPage]], inputs: Mapping[Tensor, NDArray[Any]], best: int = 0
    ) -> list[Floats]:
        counts = self._ports.write(inputs)
        self.describe(spans, counts)
        start = perf_counter()
        self.run_stage(0)
        if (steps := self._recorded) is not None:
            steps.append(StepRecord(spans, counts, perf_counter() - start, self._pool.clock.copy()))
        return self._ports.read(counts)

    @contextmanager
    def profiling(self) -> Iterator[Profile]:
        """The profile is filled in on leaving, from the steps that ran meanwhile."""
        profile, steps = Profile(), list[StepRecord]()
        self._recorded = steps
        try:
            yield profile
        finally:
            self._recorded = None
        summarise(profile, self._code.table, steps)
