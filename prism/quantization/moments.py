"""What the calibration tokens say about one input of a layer, as sums of products."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np
from scipy import linalg

from prism.formats.fields import Floats
from prism.quantization.gptq import Curvature, damped_cholesky, typical

# Work is cut in the same way for any number of threads, so that sums keep their order.
_TOKENS, _STRIP = 2048, 192
_MOST_LEVERAGE, _SINK_LEVERAGE = 2, 4
_LEAST_DAMPING = 0.005


class Moments:
    """`x` is the input as the quantised model makes it. Its product is added to `residual`.

    A few tokens have activations thousands of times the usual size, and would swamp the rest.
    So no input counts for much more than a typical one, and errors count relative to the residual,
    as the next norm will see them. The `starts` of sequences count more: all tokens attend to them.
    """

    def __init__(
        self, x: Floats, pool: Executor, residual: Floats | None = None, starts: Sequence[int] = ()
    ) -> None:
        self._x, self._pool = x, pool
        self._scarcity = max(x.shape[1] / len(x), _LEAST_DAMPING)
        self._shares = 1 / np.maximum(_relative_lengths(x) / _MOST_LEVERAGE, 1)
        if residual is not None:
            self._shares /= np.maximum(_relative_lengths(residual), 1 / _MOST_LEVERAGE)
        self._shares[list(starts)] *= _SINK_LEVERAGE
        self.hessian = self._products(x.shape[1])
        for strip in _strips(self.hessian):
            self.hessian[strip, strip.stop :] = self.hessian[strip.stop :, strip].T

    def curvature(self, group: int) -> Curvature:
        """The fewer the tokens, the less their correlations are trusted."""
        return Curvature.of(self.hessian, group, damping=self._scarcity)

    def regress(self, target: Callable[[slice], Floats], width: int) -> Floats:
        """The matrix M for which x @ M best predicts the target, which is given by token.

        Most of a drift cannot be predicted, and a fit to its noise would grow from layer to
        layer, hence the heavy damping.
        """
        lower = damped_cholesky(self.hessian.copy(), damping=1 + 8 * self._scarcity)
        products = self._products(width, target)
        solution: Floats = linalg.cho_solve((lower, True), products, check_finite=False)
        return solution

    def multiply(self, x: Floats, weight: Floats) -> Floats:
        """x @ weight.T, on all threads."""
        return np.hstack(list(self._pool.map(lambda rows: x @ weight[rows].T, _strips(weight))))

    def _products(self, width: int, target: Callable[[slice], Floats] | None = None) -> Floats:
        """x.T @ target, or x.T @ x as far as the strips on its diagonal."""
        total = np.zeros((self._x.shape[1], width), np.float32)

        def add(strip: slice) -> None:
            columns = slice(None if target else strip.stop)
            total[strip, columns] += left[:, strip].T @ right[:, columns]

        for start in range(0, len(self._x), _TOKENS):
            tokens = slice(start, start + _TOKENS)
            left = self._x[tokens] * self._shares[tokens]
            right = target(tokens) * self._shares[tokens] if target else left
            list(self._pool.map(add, reversed(_strips(total))))
        return total


def _strips(rows: Floats) -> list[slice]:
    return [slice(start, start + _STRIP) for start in range(0, len(rows), _STRIP)]


def _relative_lengths(rows: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.asarray(lengths[:, np.newaxis] / typical(lengths), np.float32)
