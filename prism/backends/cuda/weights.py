"""Sends each weight to the device as it lies in the file, and packs it there."""

from collections.abc import Callable, Iterator

import numpy as np

from prism.backends.cuda.assembler import Assembler
from prism.backends.cuda.layouts import PANEL, layout_of, panel_count
from prism.backends.cuda.sources import kernel
from prism.formats.fields import Bytes
from prism.graph import Tensor
from prism.progress import Progress

# The file's pages are released after this much, so the model is never whole in the host's memory.
_SLICE_BYTES = 16 << 20
_PACK = "pack.pack"


def reserve_loading(code: Assembler) -> None:
    """Makes room for what `load` needs."""
    code.kernels[kernel(_PACK)] = None
    for weight in code.weights:
        _sources(code, weight)
        _staging(code, weight)


def load(code: Assembler, release: Callable[[Bytes], None], progress: Progress) -> None:
    while code.constants:
        code.device.upload(*code.constants.popitem())
    done, total = 0, sum(weight.nbytes for weight in code.weights)
    for weight, address in code.weights.items():
        layout, staging = layout_of(weight.type), _staging(code, weight)
        fields = {"raw": staging, "sources": _sources(code, weight), "words": layout.words}
        for first_panel, rows in _slices(weight):
            code.device.upload(staging, rows)
            pack = code.bind(
                kernel(_PACK),
                **fields,
                panels=address + first_panel * layout.panel_bytes(weight),
                rows=len(rows),
                row_bytes=rows.shape[1],
                chunk_bytes=weight.type.row_bytes(layout.chunk),
                chunks=layout.chunks(weight),
            )
            pack((len(rows) + -len(rows) % PANEL,), min(32 * -(-rows.shape[1] // 128), 256))
            code.device.synchronize()
            release(rows)
            done += rows.nbytes
            progress("Loading weights onto the GPU", done, total)


def _sources(code: Assembler, weight: Tensor) -> int:
    return code.constant(weight.type, layout_of(weight.type).sources)


def _slice_rows(weight: Tensor) -> int:
    panels = _SLICE_BYTES // (PANEL * weight.type.row_bytes(weight.width))
    return PANEL * min(max(panels, 1), panel_count(weight))


def _staging(code: Assembler, weight: Tensor) -> int:
    return code.scratch(_slice_rows(weight) * weight.type.row_bytes(weight.width))[0]


def _slices(weight: Tensor) -> Iterator[tuple[int, Bytes]]:
    """A first panel, counted over all experts, and rows of the file from there on."""
    assert weight.data is not None
    step = _slice_rows(weight)
    for expert, rows in enumerate(
        weight.data if len(weight.shape) == 3 else weight.data[np.newaxis]
    ):
        for first in range(0, len(rows), step):
            yield expert * panel_count(weight) + first // PANEL, rows[first : first + step]
