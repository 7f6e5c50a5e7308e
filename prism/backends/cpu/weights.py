"""Gives each weight matrix its kernels and its packed copy."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from prism.backends.cpu import panels
from prism.backends.cpu.machine import available_memory
from prism.backends.cpu.memory import allocate, round_up
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.operands import PANEL, Instruction, Matrix, Pack
from prism.backends.cpu.pool import Pool, Records, Table
from prism.errors import PrismWarning
from prism.formats import BlockFormat, ElementType, Format
from prism.formats.codes import Codebook
from prism.formats.fields import Bytes
from prism.graph import Tensor
from prism.progress import Progress

# The file's pages are released after this much is packed, so the model is never in memory twice.
_SLICE_BYTES = 16 << 20
# Measured: below this many tokens, decoding a panel for each tile beats widening it once.
_WIDEN_FROM, _WIDEN_FROM_CODEBOOK = 25, 9
# For activations, the first pages of attention state, and the tokenizer.
_HEADROOM = 256 << 20


class Weights:
    """A weight with no packed copy is read from the file each time, with the same results."""

    def __init__(self, kernels: Kernels, resident: Iterable[Tensor], repack: bool | None) -> None:
        """By default the `resident` weights are packed if all of them fit in memory."""
        self._kernels = kernels
        self._offsets: dict[Tensor, int] = {}
        end = 0
        for weight in dict.fromkeys(resident):
            self._offsets[weight] = end
            end += round_up(_experts(weight) * panel_count(weight) * self.panel_bytes(weight), 64)
        self.repacked = end + _HEADROOM <= available_memory() if repack is None else repack
        if not self.repacked:
            if repack is None:
                warnings.warn(
                    f"the weights need {end / 2**30:.1f} GiB, more than is free, so they are read "
                    "from the file at each step; this is slower",
                    PrismWarning,
                    stacklevel=2,
                )
            self._offsets, end = {}, 0
        self.nbytes, self._memory = end, allocate(end, huge_pages=True)

    def formats(self, weight: Tensor) -> tuple[Format, Format, Format]:
        """Its type in the file, in a panel, and in a wide panel."""
        assert isinstance(weight.type, Format)
        packed = panels.packed(weight.type, self._kernels.isa.unsigned_bytes)
        return weight.type, packed, panels.wide(packed, self._kernels.isa.unsigned_bytes)

    def panel_bytes(self, weight: Tensor) -> int:
        return panels.panel_bytes(self.formats(weight)[1], weight.width)

    def wide_bytes(self, weight: Tensor) -> int:
        return panels.panel_bytes(self.formats(weight)[2], weight.width)

    def matrix(self, weight: Tensor, inputs: ElementType | None = None) -> Matrix:
        """`inputs` is the type of what it multiplies, if anything."""
        assert weight.data is not None
        stored, packed, wide = self.formats(weight)
        address, offset = self._kernels.address, self._offsets.get(weight)
        return Matrix(
            rows=weight.shape[-2],
            width=weight.width,
            panels=0 if offset is None else self._memory.ctypes.data + offset,
            panel_bytes=self.panel_bytes(weight),
            raw=weight.data.ctypes.data,
            row_bytes=stored.row_bytes(weight.width),
            expert_bytes=weight.data.strides[0] if len(weight.shape) == 3 else 0,
            pack=address("packing.pack", stored),
            multiply=address("tiles.multiply", packed, inputs, True) if inputs else 0,
            widen=address("packing.widen", packed),
            multiply_wide=address("tiles.multiply", wide, inputs, False) if inputs else 0,
            widen_from=_WIDEN_FROM_CODEBOOK if _has_codebook(stored) else _WIDEN_FROM,
        )

    def pack(self, pool: Pool, release: Callable[[Bytes], None], progress: Progress) -> None:
        kernel, records = self._kernels.address("matmul.pack"), Records()
        one, done = records.add((1,)), 0
        total = sum(weight.nbytes for weight in self._offsets)
        for weight in self._offsets:
            matrix = self.matrix(weight)
            for first, count, rows in self._slices(weight):
                operands = records.add(Pack(matrix, first))
                pool.run(Table([Instruction(kernel, operands, one, 1, parts=count)]))
                for part in rows:
                    release(part)
                done += rows.nbytes
                progress("Loading weights", done, total)

    def _slices(self, weight: Tensor) -> Iterator[tuple[int, int, Bytes]]:
        """A first panel, a number of panels, and their bytes in the file [experts, rows, bytes]."""
        assert weight.data is not None
        count, step = panel_count(weight), _SLICE_BYTES // self.panel_bytes(weight) + 1
        data = weight.data if len(weight.shape) == 3 else weight.data[np.newaxis]
        together = max(step // count, 1)
        for expert in range(0, len(data), together):
            for first in range(0, count, step):
                rows = data[expert : expert + together, first * PANEL : (first + step) * PANEL]
                yield expert * count + first, len(rows) * min(step, count - first), rows


def _has_codebook(format: Format) -> bool:
    return isinstance(format, BlockFormat) and isinstance(format.codes, Codebook)


def _experts(weight: Tensor) -> int:
    return math.prod(weight.shape[:-2])


def panel_count(weight: Tensor) -> int:
    return -(-weight.shape[-2] // PANEL)
