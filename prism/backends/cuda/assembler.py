"""Collects the launches of a graph, and lays out the device memory that they point to."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.backends.cuda.device import Device
from prism.backends.cuda.layouts import layout_of, panel_count
from prism.backends.cuda.sources import Kernel
from prism.backends.paging import Paging
from prism.graph import BufferType, Node, Tensor
from prism.graph.fusion import Fused
from prism.graph.tensor import Rows

BUFFERS = BufferType(alignment=256)
FEW = 32
"""The most rows in a step that only our own kernels run, and that is captured as a graph."""
PIECE = 16
"""The most tokens in a `Piece`: see common.cuh."""

Fields = dict[str, Any]
Named = dict[str, Tensor]
"""A fused node's sources and results, by their roles."""


class Shape(NamedTuple):
    """All that a step's launches depend on. Steps of one shape replay one graph."""

    tokens: int
    outputs: int
    best: int
    pieces: int
    """Their address."""
    piece_count: int
    longest_piece: int


Action = Callable[[int, Shape], None]
"""Launches a node's work, given how many rows the node has in this step."""


@dataclass(frozen=True)
class Launcher:
    """A kernel with its first argument."""

    device: Device
    kernel: Kernel
    operands: NDArray[np.void]

    def __call__(
        self, grid: tuple[int, ...], threads: int, *integers: int, pieces: int = 0, shared: int = 0
    ) -> None:
        """A Python int would be passed as 64 bits, so each argument is given its type."""
        arguments = self.operands, *[np.uint64(pieces)] * bool(pieces), *map(np.int32, integers)
        self.device.launch(self.kernel, grid, threads, arguments, shared)


class Assembler:
    """Does nothing on the device. So a first pass, with any addresses, finds what memory to get."""

    def __init__(
        self,
        device: Device,
        context: int,
        activations: Mapping[Tensor, int],
        resident: int = 0,
        scratch: int = 0,
    ) -> None:
        """`resident` is the address for weights, and `scratch` for what lasts through one node."""
        self.device, self._resident, self._scratch = device, resident, scratch
        self.resident_bytes = self.scratch_bytes = 0
        self.paging = Paging(context, attrgetter("device_address"), BUFFERS.alignment)
        self.actions: list[tuple[bool, Action]] = []
        self.kernels: dict[Kernel, None] = {}
        self.constants: dict[int, NDArray[Any]] = {}
        self.weights: dict[Tensor, int] = {}
        self.layers: dict[int, int] = {}
        """Where each one starts in a page."""
        self.folded_norms: dict[Tensor, Node] = {}
        self._activations = activations
        self._kept: dict[object, int] = {}

    def bind(self, kernel: Kernel, **fields: Any) -> Launcher:
        self.kernels[kernel] = None
        return Launcher(self.device, kernel, kernel.operands(fields))

    def emit(self, node: Node, action: Action) -> None:
        self.actions.append((node.results[0].rows is Rows.TOKENS, action))

    def at(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor.data is None:
            return self._activations[tensor]
        return self.constant(tensor, tensor.data)

    def buffer(self, key: object, nbytes: int) -> int:
        """Memory outside the plan. The same key gives the same memory."""
        if key not in self._kept:
            self._kept[key] = self._resident + self.resident_bytes
            self.resident_bytes += BUFFERS.align(nbytes)
        return self._kept[key]

    def constant(self, key: object, values: NDArray[Any]) -> int:
        address = self.buffer(key, values.nbytes)
        self.constants[address] = values
        return address

    def panels(self, weight: Tensor) -> int:
        """Where the packed copy of a weight goes."""
        panels = math.prod(weight.shape[:-2]) * panel_count(weight)
        nbytes = panels * layout_of(weight.type).panel_bytes(weight)
        self.weights[weight] = self.buffer((weight, "panels"), nbytes)
        return self.weights[weight]

    def scratch(self, *sizes: int) -> list[int]:
        """Buffers that lie apart. The next call gives the same memory again."""
        addresses, end = [], 0
        for size in sizes:
            addresses.append(self._scratch + end)
            end += BUFFERS.align(size)
        self.scratch_bytes = max(self.scratch_bytes, end)
        return addresses

    def finish(self, node: Node) -> Fields:
        """The epilogue of a fused node."""
        assert isinstance(node.op, Fused)
        named, activation = node.op.named(node), node.op.activation
        roles = "scale", "bias", "gate", "residual", "result", "int8"
        fields = {role: self.at(named.get(role)) for role in roles}
        for role in named.keys() & {"scale", "bias"}:
            fields[f"{role}_lanes"] = math.prod(named[role].shape[:-1])
        width = node.results[0].width
        return fields | {"width": width, "activation": activation.value if activation else 0}


def row_threads(width: int, most: int = 1024) -> int:
    """A thread takes four values at a time."""
    return min(32 * -(-width // 128), most)


def over_rows(launch: Launcher, rows: int, width: int) -> None:
    """For a kernel that only calls `finish_row`, and so can share a row between blocks."""
    threads = row_threads(width, most=256)
    launch((rows, -(-width // (4 * threads))), threads)
