"""The stages of a graph that run on the GPU."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from prism.backends.cuda import pages, weights
from prism.backends.cuda.assembler import FEW, PIECE, Action, Assembler, Shape
from prism.backends.cuda.device import Device
from prism.backends.cuda.lowering import lower
from prism.backends.cuda.products import folded_norms
from prism.backends.interface import Span, Store
from prism.backends.ports import Counts
from prism.formats.fields import Bytes
from prism.graph import Binding, Plan, Tensor
from prism.graph.placement import Placed
from prism.graph.tensor import Rows
from prism.progress import Progress

GPU = 1
"""Its buffer type in a plan."""
_MOST_BEST = 512
"""Beyond this, finding the best logits costs more than sending them all."""
_KEPT_SHAPES = 64
_PIECE_FIELDS = 8
_FIRST_TABLE_BYTES = 1 << 20

Actions = list[tuple[bool, Action]]


class Sizes(NamedTuple):
    """Of the device's memory."""

    activations: int
    resident: int
    scratch: int
    page_bytes: Mapping[Store, int]

    @property
    def fixed(self) -> int:
        return self.activations + self.resident + self.scratch


def measure(device: Device, placed: Placed, plan: Plan, context: int) -> Sizes:
    """Compiles nothing, and takes no memory."""
    code = Assembler(device, context, defaultdict(int))
    _lower(code, placed)
    activations = sum(buffer.nbytes for buffer in plan.buffers if buffer.type == GPU)
    page_bytes = {store: pages.cost(nbytes) for store, nbytes in code.paging.page_bytes.items()}
    return Sizes(activations, code.resident_bytes, code.scratch_bytes, page_bytes)


class GpuPart:
    """Call it inside `with device`. Closing the device frees its memory."""

    def __init__(
        self,
        device: Device,
        placed: Placed,
        binding: Binding,
        sizes: Sizes,
        context: int,
        release: Callable[[Bytes], None],
        progress: Progress,
    ) -> None:
        """`binding` has the host's buffers, which must be pinned."""
        start = device.allocate(sizes.fixed)
        resident = start + sizes.activations
        activations = _addresses(binding, start)
        code = Assembler(device, context, activations, resident, resident + sizes.resident)
        self._device, self._stages, self._paging = device, _lower(code, placed), code.paging
        self.pages = pages.DevicePages(device, code.paging.page_bytes)
        for done, kernel in enumerate(code.kernels, 1):
            device.compile(kernel)
            progress("Preparing kernels for the GPU", done, len(code.kernels))
        weights.load(code, release, progress)
        self._table, self._table_bytes = device.allocate(_FIRST_TABLE_BYTES), _FIRST_TABLE_BYTES
        self._graphs = lru_cache(_KEPT_SHAPES)(partial(_capture, device, self._stages))

    def describe(self, spans: Sequence[Span[Any]], counts: Counts, best: int) -> Shape:
        """Sends the device a `Piece` for each few tokens of a step, and the lists of pages."""
        located, addresses = self._paging.locate(spans, counts[Rows.TOKENS])
        piece_count = sum(-(-span.count // PIECE) for span in spans)
        self._make_room(8 * (len(addresses) + _PIECE_FIELDS * piece_count))
        table, pieces = self._table + 8 * _PIECE_FIELDS * piece_count, list[int]()
        for row, start, end, full, windowed, recurrent in located:
            shared = start, end, table + full, table + windowed, recurrent
            for first in range(start, end, PIECE):
                pieces += row + first - start, min(PIECE, end - first), first, *shared
        self._device.upload(self._table, np.array(pieces + addresses, np.int64))
        # Rounding up gives a few more candidates, and far fewer shapes.
        best = 1 << (best - 1).bit_length() if 0 < best <= _MOST_BEST else 0
        longest = min(max(span.count for span in spans), PIECE)
        rows = counts[Rows.TOKENS], counts[Rows.OUTPUTS]
        return Shape(*rows, best, self._table, piece_count, longest)

    def start(self, stage: int, shape: Shape) -> None:
        """Returns once the work is in the stream."""
        if max(shape.tokens, shape.outputs) <= FEW:
            self._graphs(shape)[stage]()
        else:
            _launch(self._stages[stage], shape)

    def close(self) -> None:
        self._graphs.cache_clear()

    def _make_room(self, nbytes: int) -> None:
        """Only for more than eight million positions in a step."""
        if nbytes > self._table_bytes:
            old, self._table = self._table, self._device.allocate(2 * nbytes)
            self._table_bytes = 2 * nbytes
            self._device.free(old)


def _lower(code: Assembler, placed: Placed) -> list[Actions]:
    stages, code.folded_norms = [], folded_norms(placed.graph)
    for nodes in placed.nodes_of(gpu=True):
        code.actions = []
        lower(code, nodes, placed.graph.outputs[0])
        stages.append(code.actions)
    weights.reserve_loading(code)
    return stages


def _addresses(binding: Binding, start: int) -> dict[Tensor, int]:
    """The GPU's buffers lie one after another, from `start` on."""
    bases = []
    for buffer, arena in zip(binding.plan.buffers, binding.arenas, strict=True):
        bases.append(start if buffer.type == GPU else arena.ctypes.data)
        start += buffer.nbytes * (buffer.type == GPU)
    return {x: bases[buffer] + offset for x, (buffer, offset) in binding.plan.placements.items()}


def _capture(device: Device, stages: list[Actions], shape: Shape) -> list[Callable[[], None]]:
    return [device.capture(partial(_launch, actions, shape)) for actions in stages]


def _launch(actions: Actions, shape: Shape) -> None:
    for counts_tokens, action in actions:
        if count := shape.tokens if counts_tokens else shape.outputs:
            action(count, shape)
