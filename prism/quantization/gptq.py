"""GPTQ on a type's own grid: the rounding of rows that least changes their products.

For the errors e of a row and the inputs' Hessian H, the loss is e H e. With H = U U^T and U upper
triangular that is |e U|^2, whose term j involves only the first j errors. So columns are rounded
in order, each to make its own term small.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from prism.formats import BlockFormat
from prism.formats.fields import Bytes, Floats
from prism.quantization.grids import Grid, group_size
from prism.quantization.search import round_group

_FLOOR = 0.05


def typical(values: Floats) -> float:
    """A size that neither a few massive values nor many dead ones can sway."""
    return float(np.median(values[values > 0])) if values.any() else 1.0


def damped_cholesky(hessian: Floats, damping: float) -> Floats:
    """The lower factor, in the Hessian's place. Damping makes a singular one definite."""
    diagonal = hessian.diagonal()
    np.fill_diagonal(hessian, (1 + damping) * diagonal + _FLOOR * typical(diagonal))
    lower: Floats = linalg.cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    return lower


@dataclass(frozen=True)
class Curvature:
    """A Hessian as U. Groups stay whole, and the most important groups and columns come first."""

    order: NDArray[np.intp]
    factor: Floats

    @classmethod
    def of(cls, hessian: Floats, group: int, damping: float) -> Self:
        importance = hessian.diagonal().reshape(-1, group)
        within = np.argsort(-importance, axis=1, kind="stable")
        groups = np.argsort(-importance.sum(axis=1), kind="stable")
        order = (groups[:, np.newaxis] * group + within[groups]).ravel()
        lower = damped_cholesky(hessian[np.ix_(order[::-1], order[::-1])], damping)
        return cls(order, np.asfortranarray(lower[::-1, ::-1]))

    @property
    def stiffness(self) -> Floats:
        """For each column, the cost of an error once later columns have made up for it."""
        return np.square(self.factor.diagonal()[np.argsort(self.order)])

    def loss(self, errors: Floats) -> float:
        return float(np.square(errors[:, self.order] @ self.factor).sum())


def round_rows(
    rows: Floats,
    format: BlockFormat,
    curvature: Curvature | None = None,
    factors: Floats | None = None,
    clip: float | None = None,
) -> Bytes:
    """With no curvature, each weight goes to the nearest level of its group's best scale.

    `factors` are what the columns were multiplied by, and their inputs will be divided by.
    `clip` is SDClip's k: no weight is aimed more than k standard deviations from its row's mean.
    """
    if clip is None:
        bounds = np.full((2, len(rows)), [[-np.inf], [np.inf]], np.float32)
    else:
        bounds = rows.mean(axis=1) + np.array([[-clip], [clip]], np.float32) * rows.std(axis=1)
    if curvature:
        return _round_in_order(rows, format, bounds, curvature, factors)
    # Blocks are independent, and as rows of their own they take far fewer steps.
    bounds = bounds.repeat(rows.shape[1] // format.weights, axis=1)
    return _round_in_order(rows.reshape(-1, format.weights), format, bounds).reshape(len(rows), -1)


def _round_in_order(
    rows: Floats,
    format: BlockFormat,
    bounds: Floats,
    curvature: Curvature | None = None,
    factors: Floats | None = None,
) -> Bytes:
    size, width = group_size(format), rows.shape[1]
    weights = np.ascontiguousarray(rows.T)
    grid = Grid(format, weights, bounds)
    order = curvature.order if curvature else np.arange(width)
    units = np.ones((width, 1), np.float32) if factors is None else factors[order, np.newaxis]

    codes, errors = np.empty_like(weights), np.empty_like(weights)
    scales, minimums = np.empty((2, width // size, len(rows)), np.float32)
    for start in range(0, width, size):
        span = slice(start, start + size)
        columns, group = order[span], order[start] // size
        ideal, own = weights[columns], None
        if curvature:
            own = np.ascontiguousarray(curvature.factor[span, span] / units[span])
            ideal += np.linalg.inv(own).T @ (curvature.factor[:start, span].T @ errors[:start])
        low, high = ideal.min(axis=0).clip(*bounds), ideal.max(axis=0).clip(*bounds)
        trials = grid.candidates(group, low, high)
        chosen, scale, minimum = round_group(ideal, own, bounds, grid.levels, *trials)
        codes[columns], scales[group], minimums[group] = chosen, scale, minimum
        if curvature:
            errors[span] = (weights[columns] - (scale * chosen - minimum)) / units[span]
    return grid.encode(codes, scales, minimums)
