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
from prism.graph.tensor import Rows
from prism.progress import Progress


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
        """`release` is told of each part of a weight once that has a packed copy."""
        self.isa, self.threads = isa.choose(), threads
        kernels = Kernels(self.isa, progress)
        layout = Layout(work, context, threads, kernels, repack)
        self.binding, self.footprint = work.binding, layout.footprint
        self._step, self._code = layout.step, layout.code
        self.repacked = layout.weights.repacked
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

    def run_stage(self, stage: int) -> None:
        if not self._pool.run(self._tables[stage]):
            self._code.clear_counters()
            raise Interrupted

    def interrupt(self) -> None:
        self._pool.interrupt()

    def close(self) -> None:
        self._pool.close()
