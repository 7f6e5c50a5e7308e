"""The inner loop: rounds one group of columns with each of its candidate scales."""

import numba
import numpy as np

from prism.formats.fields import Floats

_STRIP = 192  # Rows whose weights and errors fit a core's first cache.
_TABLE = 16  # A constant, so that the loop over a table's levels unrolls.
_compile = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})


def round_group(
    weights: Floats,
    factor: Floats | None,
    bounds: Floats,
    levels: Floats,
    scales: Floats,
    minimums: Floats,
) -> tuple[Floats, Floats, Floats]:
    """The codes [columns, rows], scale and minimum of each row's best of [candidates, rows].

    With a `factor`, each column is rounded after taking up the errors of those before it.
    """
    first, last = levels[0], levels[-1]
    table = None if last - first == len(levels) - 1 else levels
    assert table is None or len(table) == _TABLE
    # The best candidate so far is kept in a last place, so that its codes are the ones left.
    trials = np.stack([np.concatenate([x, x[:1]]) for x in (scales, minimums)])
    codes = np.empty(weights.shape, np.float32)
    _round(weights, np.ascontiguousarray(bounds), trials, factor, first, last, table, codes)
    return codes, trials[0, -1], trials[1, -1]


@_compile  # type: ignore[untyped-decorator]
def _round(
    weights: Floats,
    bounds: Floats,
    trials: Floats,
    factor: Floats | None,
    first: np.float32,
    last: np.float32,
    table: Floats | None,
    codes: Floats,
) -> None:
    """Numba drops the branches on None, and LLVM then vectorises each loop over lanes."""
    (columns, rows), kept = weights.shape, trials.shape[1] - 1
    errors = np.zeros((columns, _STRIP), np.float32)
    carried, inverse, loss, least = np.zeros((4, _STRIP), np.float32)
    for start in range(0, rows, _STRIP):
        count, pivot, least[:] = min(_STRIP, rows - start), np.float32(1), np.inf
        for candidate in range(kept + 1):
            for lane in range(count):
                scale, loss[lane] = trials[0, candidate, np.uint64(start + lane)], 0
                inverse[lane] = np.float32(1) / scale if scale else np.float32(0)
            for column in range(columns):
                if factor is not None:
                    pivot = factor[column, column]
                    _carry(factor, errors, column, carried)
                for lane in range(count):
                    row = np.uint64(start + lane)  # A signed index would be checked for wrapping.
                    target = weights[column, row] + carried[lane]
                    scale, minimum = trials[0, candidate, row], trials[1, candidate, row]
                    clipped = min(max(target, bounds[0, row]), bounds[1, row])
                    wanted = (clipped + minimum) * inverse[lane]
                    code = np.rint(min(max(wanted, first), last))
                    if table is not None:
                        code = first
                        for index in range(1, _TABLE):
                            below, level = table[index - 1], table[index]
                            code = level if wanted > (below + level) / np.float32(2) else code
                    value = scale * code - minimum
                    miss = (target - value) * pivot
                    loss[lane] += miss * miss
                    if candidate == kept:
                        codes[column, row] = code
                    if factor is not None:
                        errors[column, lane] = weights[column, row] - value
            for lane in range(count):
                if loss[lane] < least[lane]:
                    least[lane] = loss[lane]
                    for part in range(2):
                        trials[part, kept, start + lane] = trials[part, candidate, start + lane]


@_compile  # type: ignore[untyped-decorator]
def _carry(factor: Floats, errors: Floats, column: int, carried: Floats) -> None:
    """What a column takes up of the errors before it. Four at a time saves loads and stores."""
    carried[:], pivot = 0, factor[column, column]
    for k in range(0, column - 3, 4):
        a, b = factor[k, column] / pivot, factor[k + 1, column] / pivot
        c, d = factor[k + 2, column] / pivot, factor[k + 3, column] / pivot
        for lane in range(_STRIP):
            pair = a * errors[k, lane] + b * errors[k + 1, lane]
            carried[lane] += pair + c * errors[k + 2, lane] + d * errors[k + 3, lane]
    for k in range(column // 4 * 4, column):
        share = factor[k, column] / pivot
        for lane in range(_STRIP):
            carried[lane] += share * errors[k, lane]
