"""The stages of a graph that run on the CPU: packed and lowered once, then run a step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from prism.backends.cpu import isa
from prism.backends.cpu.layout import Layout, Work
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.pages import CpuPage, PageStore
from prism.backends.cpu.pool import Pool, Table
from prism.backends.interface import Interrupted, Span, Store
from prism.backends.ports import Counts
from prism.formats.fields import Bytes
from prism.graph import ops
from prism.graph.tensor import Rows
from prism.progress import Progress

# Each row that is looked up in the file maps many pages around it, which would add up to the table.
_LOOKUPS_KEPT = 64


class CpuPart:
    def __init__(
        self,
        work: Work,
        context: int,
        threads: int,
        release: Callable[[Bytes], None],
        progress: Progress,
        repack: bool | None,
    ) -> None:
        """`release` is told of each part of a weight that need not stay in memory."""
        self.isa, self.threads = isa.choose(), threads
        kernels = Kernels(self.isa, progress)
        layout = Layout(work, context, threads, kernels, repack)
        self.binding, self.footprint = work.binding, layout.footprint
        self._step, self._code = layout.step, layout.code
        self.repacked = layout.weights.repacked
        lookups = (x for stage in work.stages for x in stage if isinstance(x.op, ops.Lookup))
        self._looked_up = [x.sources[1] for x in lookups if self.repacked]
        self._release, self._lookups = release, 0
        self._pages = {kind: PageStore(size) for kind, size in self._step.paging.page_bytes.items()}
        self._tables = [Table([x.instruction for x in stage]) for stage in layout.stages]

        kernels.address("matmul.pack")
        self._pool = Pool(kernels, threads, self._code.scratch_bytes, len(self._code.table))
        try:
            kernels.report_done()
            layout.weights.pack(self._pool, release, progress)
        except BaseException:
            self._pool.close()
            raise

    def new_page(self, store: Store = Store.FULL) -> CpuPage:
        return self._pages[store].take()

    def describe(self, spans: Sequence[Span[Any]], counts: Counts) -> None:
        self._step.describe(spans, counts[Rows.TOKENS], counts[Rows.OUTPUTS])
        if self._lookups >= _LOOKUPS_KEPT:
            self._lookups = 0
            for table in self._looked_up:
                assert table.data is not None
                self._release(table.data)
        self._lookups += counts[Rows.TOKENS]

    def run_stage(self, stage: int) -> None:
        if not self._pool.run(self._tables[stage]):
            self._code.clear_counters()
            raise Interrupted

    def interrupt(self) -> None:
        self._pool.interrupt()

    def close(self) -> None:
        self._pool.close()
