"""A graph fused, planned, packed and lowered once, then run a step at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.backends.cpu import isa
from prism.backends.cpu.assembler import Assembler
from prism.backends.cpu.lowering import lower
from prism.backends.cpu.memory import BUFFERS, allocate
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.pages import CpuPage, PageStore
from prism.backends.cpu.pool import Pool, Table
from prism.backends.cpu.profiler import Profile, StepRecord, summarise
from prism.backends.cpu.step import Step
from prism.backends.cpu.weights import Weights
from prism.backends.interface import Interrupted, Span, Store
from prism.formats.fields import Bytes, Floats
from prism.graph import Allocator, Graph, Tensor, ops
from prism.graph.fusion import Fused, fuse
from prism.graph.tensor import I32, Rows
from prism.progress import Progress, silent


class CpuProgram:
    def __init__(
        self,
        graph: Graph,
        context: int,
        threads: int,
        release: Callable[[Bytes], None] = lambda rows: None,
        progress: Progress = silent,
        repack: bool | None = None,
    ) -> None:
        """`release` is told of each part of a weight once that has a packed copy."""
        self.isa, self.threads = isa.choose(), threads
        self._recorded: list[StepRecord] | None = None
        self._graph = fuse(graph)
        self._limits = _index_limits(self._graph)
        plan = Allocator([BUFFERS]).reserve(self._graph)
        self.binding = plan.bind(lambda buffer: allocate(buffer.nbytes, huge_pages=True))

        kernels = Kernels(self.isa, progress)
        tokens = max(x.shape[0] for x in self._graph.leaves if x.is_input)
        self._step = Step(tokens, context, threads)
        self._weights = Weights(kernels, _multiplied(self._graph), repack)
        self.repacked = self._weights.repacked
        self._code = Assembler(kernels, self.binding, self._weights, self._step)
        for node in self._graph.nodes:
            lower(self._code, node)
        self._pages = {kind: PageStore(size) for kind, size in self._step.page_bytes.items()}
        self._table = Table([lowered.instruction for lowered in self._code.table])
        self._views: dict[Tensor, NDArray[Any]] = {
            x: self.binding[x].view(np.int32 if x.type == I32 else np.float32).reshape(x.shape)
            for x in (*self._graph.leaves, *self._graph.outputs)
            if x.data is None
        }

        kernels.address("matmul.pack")
        self._pool = Pool(kernels, threads, self._code.scratch_bytes, self._table.length)
        try:
            kernels.report_done()
            self._weights.pack(self._pool, release, progress)
        except BaseException:
            self._pool.close()
            raise

    def new_page(self, store: Store = Store.FULL) -> CpuPage:
        return self._pages[store].take()

    def run(
        self, spans: Sequence[Span[CpuPage]], inputs: Mapping[Tensor, NDArray[Any]]
    ) -> list[Floats]:
        counts = {x.rows: len(values) for x, values in inputs.items()}
        for x, values in inputs.items():
            self._views[x][: counts[x.rows]] = values
            limit = self._limits.get(x)
            if limit and len(values) and not 0 <= values.min() <= values.max() < limit:
                raise ValueError(f"{x} must be from 0 to {limit - 1}")
        self._step.describe(spans, counts[Rows.TOKENS], counts.get(Rows.OUTPUTS, 0))
        start = perf_counter()
        if not self._pool.run(self._table):
            self._code.clear_counters()
            raise Interrupted
        if (steps := self._recorded) is not None:
            steps.append(StepRecord(spans, counts, perf_counter() - start, self._pool.clock.copy()))
        return [self._views[x][: counts[x.rows]] for x in self._graph.outputs]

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

    def interrupt(self) -> None:
        self._pool.interrupt()

    def close(self) -> None:
        self._pool.close()


def _multiplied(graph: Graph) -> list[Tensor]:
    """In the order of use. A table that is only looked up is better left in the file."""
    return [x for node in graph.nodes if isinstance(node.op, Fused) for x in node.op.weights(node)]


def _index_limits(graph: Graph) -> dict[Tensor, int]:
    limits: dict[Tensor, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Lookup | ops.Select):
            indices, table = node.sources
            limits[indices] = min(table.shape[0], limits.get(indices, table.shape[0]))
    return limits
