"""Gives each weight matrix its kernels and its packed copy."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import starmap
from typing import NamedTuple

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
from prism.graph.fusion import INT16
from prism.progress import Progress

# The file's pages are released after this much is packed, so the model is never in memory twice.
_SLICE_BYTES = 16 << 20
# Measured: below this many tokens, decoding a panel for each tile beats widening it once.
_WIDEN_FROM, _WIDEN_FROM_CODEBOOK = 25, 9
# For activations, the first pages of attention state, and the tokenizer.
_HEADROOM = 256 << 20


class Form(NamedTuple):
    """A weight, and its type in a panel and in a wide panel."""

    weight: Tensor
    packed: Format
    wide: Format

    @property
    def panels(self) -> int:
        """Of each expert, if there are several."""
        return -(-self.weight.shape[-2] // PANEL)

    @property
    def panel_bytes(self) -> int:
        return panels.panel_bytes(self.packed, self.weight.width)

    @property
    def wide_bytes(self) -> int:
        return panels.panel_bytes(self.wide, self.weight.width)


class Weights:
    """A weight with no packed copy is read from the file each time, with the same results."""

    def __init__(
        self, kernels: Kernels, resident: Mapping[Tensor, ElementType], repack: bool | None
    ) -> None:
        """`resident` gives weights their inputs' types. By default they are packed if all fit."""
        self._kernels = kernels
        self._offsets: dict[Form, int] = {}
        end = 0
        for form in starmap(self.form, resident.items()):
            self._offsets[form] = end
            end += round_up(math.prod(form.weight.shape[:-2]) * form.panels * form.panel_bytes, 64)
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

    def form(self, weight: Tensor, inputs: ElementType | None = None) -> Form:
        """`inputs` is the type of what it multiplies. A lookup has none, and reads exact rows."""
        assert isinstance(weight.type, Format)
        if inputs == INT16:
            return Form(weight, panels.SHORTS, panels.SHORTS)
        packed = panels.packed(weight.type, self._kernels.isa.unsigned_bytes)
        return Form(weight, packed, panels.wide(packed, self._kernels.isa.unsigned_bytes))

    def matrix(self, weight: Tensor, inputs: ElementType | None = None) -> Matrix:
        form, address = self.form(weight, inputs), self._kernels.address
        return self._stored(form)._replace(
            multiply=address("tiles.multiply", form.packed, inputs, True) if inputs else 0,
            widen=address("packing.widen", form.packed) if form.wide != form.packed else 0,
            multiply_wide=address("tiles.multiply", form.wide, inputs, False) if inputs else 0,
            widen_from=_widen_from(form),
        )

    def pack(self, pool: Pool, release: Callable[[Bytes], None], progress: Progress) -> None:
        kernel, records = self._kernels.address("matmul.pack"), Records()
        one, done = records.add((1,)), 0
        total = sum(form.weight.nbytes for form in self._offsets)
        for form in self._offsets:
            matrix = self._stored(form)
            for first, count, rows in _slices(form):
                operands = records.add(Pack(matrix, first))
                pool.run(Table([Instruction(kernel, operands, one, 1, parts=count)]))
                for part in rows:
                    release(part)
                done += rows.nbytes
                progress("Loading weights", done, total)
        for form in self._offsets:  # Reading one weight maps some of its neighbours' pages again.
            assert form.weight.data is not None
            release(form.weight.data)

    def _stored(self, form: Form) -> Matrix:
        weight, offset = form.weight, self._offsets.get(form)
        assert weight.data is not None
        packer = "packing.pack_shorts" if form.packed is panels.SHORTS else "packing.pack"
        return Matrix(
            rows=weight.shape[-2],
            width=weight.width,
            panels=0 if offset is None else self._memory.ctypes.data + offset,
            panel_bytes=form.panel_bytes,
            raw=weight.data.ctypes.data,
            row_bytes=weight.type.row_bytes(weight.width),
            expert_bytes=weight.data.strides[0] if len(weight.shape) == 3 else 0,
            pack=self._kernels.address(packer, weight.type),
        )


def _slices(form: Form) -> Iterator[tuple[int, int, Bytes]]:
    """A first panel, a number of panels, and their bytes in the file [experts, rows, bytes]."""
    weight, count, step = form.weight, form.panels, _SLICE_BYTES // form.panel_bytes + 1
    assert weight.data is not None
    data = weight.data if len(weight.shape) == 3 else weight.data[np.newaxis]
    together = max(step // count, 1)
    for expert in range(0, len(data), together):
        for first in range(0, count, step):
            rows = data[expert : expert + together, first * PANEL : (first + step) * PANEL]
            yield expert * count + first, len(rows) * min(step, count - first), rows


def _widen_from(form: Form) -> int:
    has_codebook = isinstance(form.packed, BlockFormat) and isinstance(form.packed.codes, Codebook)
    return _WIDEN_FROM_CODEBOOK if has_codebook else _WIDEN_FROM
