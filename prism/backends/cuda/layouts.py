"""How a type's weights lie on the device. All of it follows from the type's declaration.

A chunk is 256 weights of a row, or 64 floats. It has the same bits as in the file, in another
order: each field's values lie together, whole and in sequence. One decoder then reads every type,
given a few constants, and one kernel packs every type, given where each bit comes from.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from prism.formats import BlockFormat, ElementType, FloatFormat
from prism.formats.blocks import Scale
from prism.formats.codes import Codebook, Trits
from prism.formats.fields import Integers, Planes, Reals
from prism.graph import Tensor
from prism.graph.fusion import input_type

PANEL = 32
"""Rows that are packed side by side: one for each lane of a warp."""

Sources = NDArray[np.int32]
"""[values, bits]: for each bit of a field, its place in a chunk of the file. See pack.cu."""


@dataclass(frozen=True, eq=False)
class Layout:
    chunk: int
    input_words: int
    """Of the input that one chunk multiplies."""
    sources: Sources
    """[32, words]"""
    header: str
    """The constants for decoding.cuh."""
    is_plain: bool
    """Whether decoding needs no table, and only one scale for 32 weights."""

    @property
    def words(self) -> int:
        return int(self.sources.shape[1])

    def chunks(self, weight: Tensor) -> int:
        return -(-weight.width // self.chunk)

    def panel_bytes(self, weight: Tensor) -> int:
        return PANEL * 4 * self.words * self.chunks(weight)


def panel_count(weight: Tensor) -> int:
    return -(-weight.shape[-2] // PANEL)


@cache
def layout_of(format: ElementType) -> Layout:
    chunk = _Chunk(format, 256 if isinstance(format, BlockFormat) else 64)
    if isinstance(format, FloatFormat):
        chunk.add("Codes", format.value, 1)
    else:
        assert isinstance(format, BlockFormat)
        _add_codes(chunk, format.codes)
        chunk.constants["GROUP"] = format.group
        for name, scale in (("Scale", format.scale), ("Minimum", format.minimum or Scale())):
            chunk.add(f"Block{name}", scale.block, 1)
            chunk.add(f"Group{name}", scale.groups, format.weights // format.group)
    return chunk.finish()


class _Chunk:
    """Takes fields one after another."""

    def __init__(self, format: ElementType, weights: int) -> None:
        self.format, self.weights = format, weights
        self.constants: dict[str, int | str] = {
            "KIND": "FLOATS",
            "CHUNK": weights,
            "BLOCK": format.weights,
            "GROUP": 32,
            "BIAS": 0,
            "STEP": 1,
            "ENTRY_QUADS": 1,
        }
        self.entries = np.zeros(16, np.int8)
        names = "Codes Signs Nudges BlockScale GroupScale BlockMinimum GroupMinimum"
        self._fields = dict.fromkeys(names.split(), "Absent")
        self._bits: list[int] = []

    def find(self, planes: Planes, count: int) -> Sources:
        """For a field with `count` values in each block."""
        index = np.arange(count)[:, np.newaxis]
        return self.repeat(np.hstack([x.position(index) + np.arange(x.width) for x in planes]))

    def repeat(self, block: Sources) -> Sources:
        blocks = range(self.weights // self.format.weights)
        return np.vstack([block + 8 * self.format.size * number for number in blocks])

    def add(self, name: str, field: Integers | Reals | None, count: int) -> None:
        if isinstance(field, Reals):
            times, over = float(field.times).as_integer_ratio()
            meaning = f"{field.encoding.name}, {times}, {over}, 0"
            self.add_bits(name, self.find(field.planes, count), meaning)
        elif field:
            assert not field.table, "only codes have tables"
            meaning = f"{'SIGNED' if field.signed else 'UNSIGNED'}, {field.step}, 1, {field.zero}"
            self.add_bits(name, self.find(field.planes, count), meaning)

    def add_bits(self, name: str, sources: Sources, meaning: str = "UNSIGNED, 1, 1, 0") -> None:
        self._fields[name] = f"Field<{len(self._bits)}, {sources.shape[1]}, {meaning}>"
        self._bits += sources.ravel().tolist()

    def finish(self) -> Layout:
        bits = np.array(self._bits + [-1] * (-len(self._bits) % 32), np.int32).reshape(-1, 32)
        input_words = input_type(self.format).row_bytes(self.weights) // 4
        constants = self.constants | {"WORDS": len(bits), "INPUT_WORDS": input_words}
        entries = ", ".join(map(hex, self.entries.astype(np.int8).ravel().view("<u4")))
        lines = [f"constexpr int {name} = {value};" for name, value in constants.items()]
        lines += [f"using {name} = {field};" for name, field in self._fields.items()]
        lines.append(f"__device__ const unsigned ENTRIES[] = {{{entries}}};")
        is_plain = (constants["KIND"], constants["GROUP"]) == ("PLANES", 32)
        return Layout(self.weights, input_words, bits.T.copy(), "\n".join(lines), is_plain)


def _add_codes(chunk: _Chunk, codes: Integers | Trits | Codebook) -> None:
    """They come first, and decode to signed bytes that are a code plus BIAS."""
    count = chunk.format.weights
    if isinstance(codes, Codebook):
        bias = -min(codes.values) if codes.nudges else 0
        chunk.constants.update(KIND="CODEBOOK", BIAS=bias, ENTRY_QUADS=codes.run // 4)
        chunk.entries = np.array(codes.levels)[codes.entries] + bias + bool(codes.nudges)
        chunk.add_bits("Codes", chunk.find(codes.index, count // codes.run))
        for name, plane in (("Signs", codes.signs), ("Nudges", codes.nudges)):
            if plane:
                chunk.add_bits(name, chunk.find((plane,), count // 8))
    elif isinstance(codes, Trits):
        # Digits are too slow to extract in a matmul, so they take two bits each.
        places = np.array([[8 * byte + (factor << 16)] for byte, factor in codes.places])
        chunk.constants.update(KIND="PLANES", BIAS=1)
        chunk.add_bits("Codes", _in_quads(chunk.repeat(places + np.arange(2))))
    elif codes.table:
        chunk.constants.update(KIND="TABLE")
        chunk.entries = np.array(codes.table).reshape(16)
        chunk.add_bits("Codes", chunk.find(codes.planes, count))
    else:
        assert max(codes.values) + codes.zero < 128, "a code must fit in a signed byte"
        chunk.constants.update(KIND="PLANES", BIAS=codes.zero, STEP=codes.step)
        chunk.add_bits("Codes", _in_quads(chunk.find(codes.planes, count)))


def _in_quads(codes: Sources) -> Sources:
    """In the order of `quad_of_planes`."""
    planes, done = [], 0
    for width in (8, 4, 2, 1):
        if codes.shape[1] & width:
            words = codes[:, done : done + width].reshape(-1, 8 // width, 4, width)
            planes.append(words.swapaxes(1, 2).ravel())
            done += width
    return np.concatenate(planes).reshape(codes.shape)
