"""The inner loop: rounds one group of columns with each of its candidate scales."""

import numba
import numpy as np

from prism.formats.fields import Floats


@numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})  # type: ignore[untyped-decorator]
def round_group(
    weights: Floats,
    factor: Floats,
    bounds: Floats,
    levels: Floats,
    scales: Floats,
    minimums: Floats,
    codes: Floats,
) -> Floats:
    """Gives the loss [candidates, rows], and leaves the last candidate's `codes` [columns, rows].

    Each column is rounded after taking up the errors of those before it. The loops over rows are
    kept simple enough for LLVM to vectorise.
    """
    columns, rows = weights.shape
    losses, errors = np.zeros_like(scales), np.empty_like(weights)
    target, wanted, inverse = weights[0].copy(), weights[0].copy(), weights[0].copy()
    low, high, first, last = bounds[0], bounds[1], levels[0], levels[-1]
    for candidate in range(len(scales)):
        scale, minimum, loss = scales[candidate], minimums[candidate], losses[candidate]
        for row in range(rows):
            inverse[row] = np.float32(1) / scale[row] if scale[row] else np.float32(0)
        for column in range(columns):
            weight, code, error = weights[column], codes[column], errors[column]
            pivot = factor[column, column]
            for row in range(rows):
                target[row] = weight[row]
            for earlier in range(column):
                share, other = factor[earlier, column] / pivot, errors[earlier]
                if share != 0:
                    for row in range(rows):
                        target[row] += share * other[row]
            for row in range(rows):
                clipped = min(max(target[row], low[row]), high[row])
                wanted[row] = (clipped + minimum[row]) * inverse[row]
            if last - first == len(levels) - 1:
                for row in range(rows):
                    code[row] = np.rint(min(max(wanted[row], first), last))
            else:
                for row in range(rows):
                    code[row] = first
                for index in range(1, len(levels)):
                    level = levels[index]
                    middle = (levels[index - 1] + level) / np.float32(2)
                    for row in range(rows):
                        code[row] = level if wanted[row] > middle else code[row]
            for row in range(rows):
                value = scale[row] * code[row] - minimum[row]
                error[row] = weight[row] - value
                miss = (target[row] - value) * pivot
                loss[row] += miss * miss
    return losses
