"""Chooses the devices that run a graph."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from prism.backends.cpu.program import CpuProgram
from prism.backends.hardware import GpuLayers, Hardware
from prism.formats.fields import Bytes
from prism.graph import Graph
from prism.progress import Progress

if TYPE_CHECKING:
    from prism.backends.split import SplitProgram

__all__ = ["GpuLayers", "Hardware", "open_program"]


def open_program(
    graph: Graph,
    context: int,
    hardware: Hardware,
    release: Callable[[Bytes], None],
    progress: Progress,
) -> "CpuProgram | SplitProgram":
    """`release` is told of each part of a weight once that has been copied."""
    if hardware.gpu_layers:
        from prism.backends.split import SplitProgram

        return SplitProgram(graph, context, hardware, release, progress)
    return CpuProgram(
        graph, context, hardware.threads, release, progress, hardware.repack, hardware.memory_limit
    )
