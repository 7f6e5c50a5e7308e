"""A graph that runs on a GPU, wholly or in turns with the CPU."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from prism.backends.cpu import isa, memory
from prism.backends.cpu.layout import Work
from prism.backends.cpu.machine import available_memory
from prism.backends.cpu.pages import CpuPage
from prism.backends.cpu.part import CpuPart
from prism.backends.cuda import assembler
from prism.backends.cuda.device import Device
from prism.backends.cuda.pages import DevicePages
from prism.backends.cuda.part import GPU, GpuPart, Sizes, measure
from prism.backends.footprint import Footprint
from prism.backends.hardware import Hardware
from prism.backends.interface import Interrupted, Needs, Room, Span, Store
from prism.backends.ports import Ports
from prism.errors import PrismError
from prism.formats.fields import Bytes, Floats
from prism.graph import Allocator, Binding, Context, Graph, Plan, Tensor
from prism.graph.placement import Placed, count_layers, place
from prism.progress import Progress

HEADROOM = 512 << 20
"""Of the GPU's memory: for machine code, captured graphs and cuBLAS."""
AUTO_POSITIONS = 8192
"""Unless a context was asked for, "auto" leaves room for a sequence of this length."""


class SplitPage:
    """Each device holds the state of its own layers."""

    def __init__(
        self, pages: DevicePages, store: Store, host: CpuPage | None, device_address: int
    ) -> None:
        self._pages, self._store, self._host = pages, store, host
        self.address, self.device_address = host.address if host else 0, device_address

    def copy(self) -> "SplitPage":
        host = self._host.copy() if self._host else None
        address = self._pages.take(self._store, self.device_address)
        return SplitPage(self._pages, self._store, host, address)

    def __del__(self) -> None:
        self._pages.give_back(self._store, self.device_address)


class SplitProgram:
    def __init__(
        self,
        graph: Graph,
        context: int,
        hardware: Hardware,
        release: Callable[[Bytes], None],
        progress: Progress,
    ) -> None:
        self.isa, self._interrupted = isa.choose(), False
        self._device, self._cpu = Device(), None
        host_bytes = available_memory() if hardware.memory_limit is None else hardware.memory_limit
        with ExitStack() as undo:
            undo.callback(self._device.close)
            with self._device as device:
                self.gpu_layers, placed, plan, sizes, room = _fit(graph, context, hardware, device)
                sizes_on_host = (x.nbytes * (x.type != GPU) for x in plan.buffers)
                binding = Binding(plan, tuple(map(device.pinned, sizes_on_host)))
                self._gpu = GpuPart(device, placed, binding, sizes, context, release, progress)
            undo.callback(self._gpu.close)
            footprint = Footprint(0, sum(map(len, binding.arenas)), dict.fromkeys(Store, 0))
            if stages := placed.nodes_of(gpu=False):
                work = Work(placed.graph, binding, stages)
                self._cpu = CpuPart(
                    work, context, hardware.threads, release, progress, hardware.repack
                )
                footprint = self._cpu.footprint
                undo.callback(self._cpu.close)
            self._close = undo.pop_all().close
        self._ports = Ports(graph, placed.graph, binding)
        # The stages take turns, so each is the (index // 2)th of its own device.
        self._on_gpu = [stage.on_gpu for stage in placed.stages]
        self.rooms = [footprint.room(host_bytes), room]

    def new_page(self, store: Store = Store.FULL) -> SplitPage:
        host = self._cpu.new_page(store) if self._cpu else None
        return SplitPage(self._gpu.pages, store, host, self._gpu.pages.take(store))

    def run(
        self, spans: Sequence[Span[SplitPage]], inputs: Mapping[Tensor, NDArray[Any]], best: int = 0
    ) -> list[Floats]:
        self._interrupted = False
        counts = self._ports.write(inputs)
        outputs = self._ports.read(counts)
        if self._cpu:
            self._cpu.describe(spans, counts)
        with self._device as device:
            shape = self._gpu.describe(spans, counts, best)
            if shape.best:
                outputs[0].fill(-np.inf)
            for index, on_gpu in enumerate(self._on_gpu):
                if self._interrupted:
                    raise Interrupted
                if on_gpu:
                    self._gpu.start(index // 2, shape)
                    device.synchronize()
                else:
                    assert self._cpu
                    self._cpu.run_stage(index // 2)
        return outputs

    def profiling(self) -> NoReturn:
        raise PrismError("only the CPU's ops can be profiled; for a GPU, use NVIDIA's Nsight")

    def interrupt(self) -> None:
        """A GPU finishes the stage that it has begun."""
        self._interrupted = True
        if self._cpu:
            self._cpu.interrupt()

    def close(self) -> None:
        self._close()


class _Trial(NamedTuple):
    layers: int
    placed: Placed
    plan: Plan
    sizes: Sizes
    room: Room


def _fit(graph: Graph, context: int, hardware: Hardware, device: Device) -> _Trial:
    """The layers that were asked for, if they fit along with a sequence."""
    asked, every = hardware.gpu_layers, max(count_layers(graph), 1)
    needs, free = Needs.of(graph), device.free_bytes()
    positions = (hardware.positions or AUTO_POSITIONS) if asked == "auto" else needs.step
    pages = needs.pages(min(positions, context))

    def attempt(layers: int) -> _Trial:
        placed = place(graph, layers, hardware.cpu_moe, isa.choose().short_dot)
        # The first output is filled with -inf before a step, so nothing else may lie there.
        plan = Allocator([memory.BUFFERS, assembler.BUFFERS]).reserve(
            placed.graph, dict.fromkeys(placed.on_gpu, GPU), [Context(placed.graph.outputs[:1])]
        )
        sizes = measure(device, placed, plan, context)
        taken = sizes.fixed + HEADROOM
        room = Room("GPU memory", free - taken, sizes.page_bytes, taken)
        return _Trial(layers, placed, plan, sizes, room)

    def need(trial: _Trial) -> int:
        return trial.room.taken + trial.room.size(pages)

    wanted = attempt(min(asked, every) if isinstance(asked, int) else every)
    if need(wanted) <= free:
        return wanted
    most = bisect_left(range(1, wanted.layers), True, key=lambda n: need(attempt(n)) > free)
    if most and asked == "auto":
        return attempt(most)
    fix = f"At most {most} of its layers fit" if most else "Not one of its layers fits"
    raise PrismError(
        f"with gpu_layers={wanted.layers}, the model needs {need(wanted) / 2**30:.2f} "
        f"GiB, but the {device.name} has {free / 2**30:.2f} GiB free. "
        f"{fix}: use gpu_layers={most} (-ngl {most})"
    )
