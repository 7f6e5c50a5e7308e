"""AWQ: scales up the columns that matter most, and their inputs down by as much."""

import math
from concurrent.futures import Executor

import numpy as np

from prism.formats import BlockFormat
from prism.formats.fields import Floats
from prism.gguf.draft import Draft
from prism.quantization.gptq import Curvature, round_rows, typical
from prism.quantization.sites import Source

_STRENGTHS = (0, 1 / 8, 1 / 4)
"""If errors were in proportion to a group's RMS, a quarter would always be best."""
_TRIAL_ROWS = 128
_MOST, _MOST_FOR_TABLE = 16, 64


def balance(
    source: Source, format: BlockFormat, curvature: Curvature, rows: Floats, pool: Executor
) -> Floats:
    """A factor for each of the source's rows. Stiff columns with small weights get large ones.

    How large is settled by trial, on a few of the `rows` that read the input.
    """
    cost, power = (
        _relative(np.bincount(source.rows, values).astype(np.float32))
        for values in (curvature.stiffness, np.square(rows).mean(axis=0))
    )
    choices = [((cost / power) ** strength).clip(1 / _MOST, _MOST) for strength in _STRENGTHS]
    rows = rows[:: math.ceil(len(rows) / _TRIAL_ROWS)]

    def loss(own: Floats) -> float:
        factors = own[source.rows]
        raw = round_rows(rows * factors, format, curvature, factors)
        return curvature.loss(format.decode(raw) / factors - rows)

    return np.asarray(choices[np.argmin(list(pool.map(loss, choices)))])


def balance_table(format: BlockFormat, energy: Floats, rows: Floats) -> Floats:
    """For a head that is also the embedding, where nothing undoes the scaling of a looked-up row.

    A factor s adds (s - 1)^2 times a column's power to the lookup's error, and divides the head's
    by s^2. So only columns that are nearly flat, and meet large inputs, move much. GPT-2 has three
    whose inputs are so large that 8-bit activations lose the others.
    """
    noise = 4 / len(format.codes.values) ** 2
    gain = noise * _relative(energy) / _relative(np.square(rows).mean(axis=0))
    return np.asarray((1 + gain) ** 0.25).clip(1, _MOST_FOR_TABLE)


def fold(draft: Draft, source: Source, factors: Floats) -> None:
    """Multiplies the source's rows, which are already in the draft, by the factors."""
    weight, first, vectors = source.weight, 0, [source.weight, source.bias]
    if len(weight.shape) == 2:
        assert weight.data is not None and isinstance(weight.type, BlockFormat)
        draft.write(weight.data, weight.type.rescale(weight.data, factors))
        # The weight may be a part of its tensor, and then so is the bias.
        whole = draft.file.tensors[weight.name].data
        first = (weight.data.ctypes.data - whole.ctypes.data) // weight.data.shape[1]
        vectors = [source.bias]
    for vector in filter(None, vectors):
        place = draft.file.tensors[vector.name].data
        values = place.view(np.float32).flatten()
        values[first : first + len(factors)] *= factors
        draft.write(place, values.view(np.uint8))


def _relative(values: Floats) -> Floats:
    return np.asarray(values / typical(values)).clip(1e-6)
