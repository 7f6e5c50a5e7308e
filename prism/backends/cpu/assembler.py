"""Collects instructions with their operands, and puts a barrier wherever two would race."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from prism.backends.cpu import operands
from prism.backends.cpu.memory import allocate
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.pool import Records
from prism.backends.cpu.step import Step
from prism.backends.cpu.weights import Weights
from prism.formats.fields import Bytes
from prism.graph import Node, Tensor
from prism.graph.plan import Binding


@dataclass(frozen=True)
class Lowered:
    node: Node
    kernel: str
    instruction: operands.Instruction


class Assembler:
    """Owns the records and the buffers that its instructions point to."""

    def __init__(self, kernels: Kernels, binding: Binding, weights: Weights, step: Step) -> None:
        self.kernels, self.weights, self.step = kernels, weights, step
        self.records = Records()
        self.table: list[Lowered] = []
        self.scratch_bytes = 0
        self.layers: dict[int, operands.Heads] = {}
        self.routes: dict[Tensor, operands.Route] = {}
        self._binding = binding
        self._addresses: dict[Tensor | None, int] = {None: 0}
        self._buffers: dict[tuple[object, int], Bytes] = {}
        # The bytes that were read, and written, since the last barrier.
        self._read: list[range] = []
        self._written: list[range] = []

    def emit(
        self,
        node: Node,
        kernel: str,
        record: tuple[Any, ...],
        units: int | None = None,
        per_item: int = 1,
        parts: int = 1,
        scratch: int = 0,
        choices: tuple[Any, ...] = (),
    ) -> None:
        """Each of a node's instructions counts as writing its results, so barriers part them."""
        reads, writes = self._extents(node.sources), self._extents(node.results)
        barrier = _overlap(writes, self._read) or _overlap(reads + writes, self._written)
        if barrier:
            self._read, self._written = [], []
        self._read += reads
        self._written += writes
        self.scratch_bytes = max(self.scratch_bytes, scratch)
        address = self.kernels.address(kernel, *choices)
        addresses = address, self.records.add(record), units or self.rows(node)
        self.table.append(
            Lowered(node, kernel, operands.Instruction(*addresses, per_item, parts, barrier))
        )

    def at(self, tensor: Tensor | None) -> int:
        if tensor and tensor not in self._addresses:
            self._addresses[tensor] = self._binding[tensor].ctypes.data
        return self._addresses[tensor]

    def rows(self, node: Node) -> int:
        """The address of the number of rows that the node has in a step."""
        return self.step.count(node.results[0].rows)

    def buffer(self, key: object, nbytes: int) -> int:
        """Zeroed memory outside the plan. The same key and size give the same memory."""
        if (key, nbytes) not in self._buffers:
            self._buffers[key, nbytes] = allocate(nbytes)
        return int(self._buffers[key, nbytes].ctypes.data)

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def clear_counters(self) -> None:
        """An interrupted step may have left some half counted."""
        for (key, _), buffer in self._buffers.items():
            if key == "counters":
                buffer[:] = 0

    def _extents(self, tensors: Iterable[Tensor]) -> list[range]:
        placed = (x for x in tensors if x.root.data is None)
        return [range(self.at(x), self.at(x) + x.nbytes) for x in placed]


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
