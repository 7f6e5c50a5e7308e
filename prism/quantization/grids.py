"""The values that a type can hold, and the scales worth trying, all from its declaration.

Here weights are transposed, [columns, rows], so that each step works on many rows at once.
"""

import numpy as np

from prism.formats import BlockFormat
from prism.formats.blocks import Factors, Scale
from prism.formats.fields import Bytes, Floats, Integers

LEAST_HALF, MOST_HALF = 2.0**-24, 65504.0


def group_size(format: BlockFormat) -> int:
    """How many weights share a scale."""
    return format.group if format.scale.groups else format.weights


class Grid:
    """The grid of some rows. Where a block's groups share a unit, these weights fix it."""

    def __init__(self, format: BlockFormat, weights: Floats, bounds: Floats) -> None:
        self._format = format
        self.levels = np.array(sorted(format.codes.values), np.float32)
        groups = weights.reshape(-1, group_size(format), weights.shape[1])
        low, high = (
            np.minimum(groups.min(axis=1).clip(*bounds), 0),
            groups.max(axis=1).clip(*bounds),
        )
        per_block = format.weights // group_size(format)
        first, last = self.levels[[0, -1]]
        if format.minimum:
            # Each end of a group's range is tried at several places, in every combination.
            ends = self._overshoots(7, reach=0.7)
            self._below, self._above = (x.reshape(-1, 1) for x in np.meshgrid(ends, ends))
            self._scale = _Steps(format.scale, (high - low) / last, per_block)
            self._minimum = _Steps(format.minimum, -low, per_block)
        else:
            # The largest weight is tried near either end of the levels: a scale may be negative.
            ends = self._overshoots(16, reach=1)
            self._places = np.concatenate([first - ends, last + ends])[:, np.newaxis]
            self._scale = _Steps(
                format.scale, np.maximum(high, -low) / max(last, -first), per_block
            )

    def candidates(self, group: int, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Scales and minimums [candidates, rows] for a group whose weights have this range."""
        if not self._format.minimum:
            scales = np.where(high > -low, high, low) / self._places
            return self._scale.nearest(group, scales), np.zeros_like(scales)
        low, last = np.minimum(low, 0), self.levels[-1]
        scales = self._scale.nearest(group, (high - low) / (self._below + last + self._above))
        minimums = (scales * (last + self._above - self._below) - high - low) / 2
        return scales, self._minimum.nearest(group, minimums)

    def encode(self, codes: Floats, scales: Floats, minimums: Floats) -> Bytes:
        """Codes [columns, rows] and the chosen candidates [groups, rows], as rows of bytes."""
        minimum = self._minimum.factors(minimums) if self._format.minimum else None
        blocks = codes.T.reshape(-1, self._format.weights)
        raw = self._format.encode_blocks(blocks, self._scale.factors(scales), minimum)
        return raw.reshape(codes.shape[1], -1)

    def _overshoots(self, count: int, reach: float) -> Floats:
        """How far past the last level an extreme may lie, 0 included.

        Coarse grids gain by clipping it. Fine ones gain by luck, from a scale that happens to fit.
        """
        steps = np.linspace(-((len(self.levels) / 16) ** 0.75), 1.3, count, dtype=np.float32)
        steps -= steps[np.abs(steps).argmin()]
        return steps * reach * float(np.diff(self.levels).max())


class _Steps:
    """What a scale or a minimum can be: any half, or a whole multiple of its block's unit."""

    def __init__(self, field: Scale, expected: Floats, per_block: int) -> None:
        self._per_block, self._units = per_block, None
        if isinstance(field.groups, Integers):
            self._range = min(field.groups.values), max(field.groups.values)
            largest = expected.reshape(-1, per_block, expected.shape[1]).max(axis=1)
            self._units = np.maximum(_to_half(largest / self._range[1]), LEAST_HALF)

    def nearest(self, group: int, values: Floats) -> Floats:
        if self._units is None:
            return _to_half(values)
        unit = self._units[group // self._per_block]
        return np.asarray(np.rint(values / unit).clip(*self._range) * unit)

    def factors(self, values: Floats) -> Factors:
        values = values.T.reshape(-1, self._per_block)
        if self._units is None:
            return Factors(values, np.ones_like(values))
        units = self._units.T.reshape(-1, 1)
        return Factors(units, np.rint(values / units))


def _to_half(values: Floats) -> Floats:
    """Adding 1.5 * 2**13 times a value's power of two leaves 11 bits. A cast is far slower."""
    values = values.clip(-MOST_HALF, MOST_HALF)
    power = (values.view(np.int32) & 0x7F800000).view(np.float32)
    rounder = np.maximum(power, 2.0**-14) * (1.5 * 2**13)
    return np.asarray(values + rounder - rounder)
