"""A graph fused, planned and lowered. Its memory has addresses, but costs nothing until used."""

from typing import NamedTuple

from prism.backends.cpu import isa
from prism.backends.cpu.assembler import Assembler
from prism.backends.cpu.lowering import lower
from prism.backends.cpu.memory import BUFFERS, allocate
from prism.backends.cpu.native import Kernels, NoKernels
from prism.backends.cpu.step import Step
from prism.backends.cpu.weights import Weights
from prism.backends.footprint import Footprint
from prism.backends.interface import PAGE, Needs, Store
from prism.formats import ElementType
from prism.graph import Allocator, Binding, Graph, Node, Tensor, ops
from prism.graph.fusion import Fused, fuse


class Work(NamedTuple):
    graph: Graph
    """Fused."""
    binding: Binding
    stages: list[list[Node]]
    """The runs of its nodes that fall to the CPU."""


def fused(graph: Graph) -> Graph:
    return fuse(graph, isa.choose().short_dot)


def whole(graph: Graph) -> Work:
    graph = fused(graph)
    plan = Allocator([BUFFERS]).reserve(graph)
    binding = plan.bind(lambda buffer: allocate(buffer.nbytes, huge_pages=True))
    return Work(graph, binding, [graph.nodes])


class Layout:
    def __init__(
        self, work: Work, context: int, threads: int, kernels: Kernels, repack: bool | None
    ) -> None:
        self._binding, self._nodes = work.binding, [x for stage in work.stages for x in stage]
        self.step = Step(Needs.of(work.graph).step, context, threads)
        self.weights = Weights(kernels, _multiplied(self._nodes), repack)
        self.code = Assembler(kernels, work.binding, self.weights, self.step)
        self.stages = []
        for nodes in work.stages:
            first = len(self.code.table)
            for node in nodes:
                lower(self.code, node)
            self.stages.append(self.code.table[first:])

    @property
    def footprint(self) -> Footprint:
        page_bytes = dict(self.step.paging.page_bytes)
        workspace = sum(map(len, self._binding.arenas)) + self.code.buffer_bytes
        workspace += sum(page_bytes.values()) + self.step.threads * self.code.scratch_bytes
        # Rope's tables grow with the longest sequence.
        ropes = {node.op for node in self._nodes if isinstance(node.op, ops.Rope)}
        page_bytes[Store.FULL] += sum(PAGE * 16 * len(op.frequencies) for op in ropes)
        return Footprint(self.weights.nbytes, workspace, page_bytes)


def predict(graph: Graph, context: int, threads: int, repack: bool = True) -> Footprint:
    """Compiles nothing, and reads no weight."""
    return Layout(whole(graph), context, threads, NoKernels(isa.choose()), repack).footprint


def _multiplied(nodes: list[Node]) -> dict[Tensor, ElementType]:
    """Each weight and its input's type. A table that is only looked up is better left unpacked."""
    return {
        weight: node.op.named(node)["x"].type
        for node in nodes
        if isinstance(node.op, Fused)
        for weight in node.op.weights(node)
    }
