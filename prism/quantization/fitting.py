"""Quantises a model from its first layer to its last, with the original running beside it.

Each matrix is fitted to give the original's results from the inputs that the quantised layers
before it produce, so it makes up for some of their error.
"""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prism.architectures import build_decoder
from prism.errors import ModelError
from prism.formats import F32, BlockFormat
from prism.formats.fields import Floats
from prism.graph.rewrite import keep_every_row
from prism.quantization import scaling
from prism.quantization.activations import Activations
from prism.quantization.gptq import Curvature
from prism.quantization.moments import Moments
from prism.quantization.rounding import Adjust, Matrix, Rounder
from prism.quantization.sites import Site, find_sites

_FEWEST_TOKENS = 16
"""An expert that saw fewer is only rounded."""


def fit_model(rounder: Rounder, sequences: list[list[int]], threads: int, awq: bool) -> None:
    tensors = rounder.source.tensors
    matrices = {name for name, x in rounder.changes.items() if isinstance(x, BlockFormat)}
    vectors = {name for name, x in tensors.items() if x.format == F32 and len(x.shape) == 1}
    with closing(build_decoder(rounder.source)) as original:
        old_graph = keep_every_row(original.graph)
        old_sites = find_sites(old_graph, matrices)
        _fill_the_rest(rounder, old_sites)
        # A graph takes copies of its vectors, so this one has had to wait for them.
        with closing(build_decoder(rounder.draft.file)) as copy:
            new_graph = keep_every_row(copy.graph)
            new_sites = find_sites(new_graph, matrices, matrices | vectors if awq else ())
            fitter = _Fitter(
                rounder,
                Activations(old_graph, [site.stop for site in old_sites], sequences, threads),
                Activations(new_graph, [site.stop for site in new_sites], sequences, threads),
            )
            for old, new in zip(old_sites, new_sites, strict=True):
                fitter.fit(old, new)


def _fill_the_rest(rounder: Rounder, sites: list[Site]) -> None:
    """All that no site covers. A tied head is needed before its turn, so it is rounded twice."""
    covered = Counter[str]()
    for site in sites:
        for weight in site.weights:
            covered[weight.name] += weight.nbytes
    tied = {site.weights[0].name for site in sites if site.is_tied}
    tensors = rounder.source.tensors.items()
    rest = [name for name, x in tensors if covered[name] < x.data.nbytes or name in tied]
    rounder.fill_whole(rest, later=covered.total())


@dataclass
class _Fitter:
    rounder: Rounder
    exact: Activations
    rounded: Activations

    def fit(self, old: Site, new: Site) -> None:
        self.exact.advance()
        self.rounded.advance()
        x = self.rounded[new.x]
        if not np.isfinite(np.vdot(x, x)):
            raise ModelError(f"The inputs of {new.weights[0].name!r} are not all finite.")
        if new.choices:
            self._fit_experts(old, new, x, self.rounded[new.choices])
            return

        matrices = list(map(Matrix.of, old.weights, new.weights))
        residual = self.exact.get(old.residual)
        moments = Moments(x, self.rounder.pool, residual, self.exact.starts)
        # Correcting a tied head would spoil its rows as embeddings.
        correct = None if new.is_tied else self._correction(old, new, moments)
        curvatures = {group: moments.curvature(group) for group in {m.group for m in matrices}}

        factors, centre = self._scale(new, matrices, moments, curvatures[matrices[0].group])
        x /= factors

        def adjust(rows: Floats, part: slice) -> Floats:
            return centre + ((correct(rows, part) if correct else rows) - centre) * factors

        for matrix in matrices:
            self.rounder.fill(matrix, curvatures[matrix.group], adjust, factors)

    def _scale(
        self, site: Site, matrices: list[Matrix], moments: Moments, curvature: Curvature
    ) -> tuple[Floats, Floats]:
        """Shrinks the input at its source. Gives each column's factor, and its fixed point."""
        centre = np.zeros(site.x.width, np.float32)
        if not site.source:
            return centre + 1, centre
        rows, format = np.concatenate([x.sample() for x in matrices]), matrices[0].blocks
        if site.is_tied:
            # What all rows have in common moves all logits alike, so it need not be scaled.
            centre = rows.mean(axis=0) if site.makes_logits else centre
            own = scaling.balance_table(format, moments.hessian.diagonal(), rows - centre)
        else:
            own = scaling.balance(site.source, format, curvature, rows, self.rounder.pool)
        scaling.fold(self.rounder.draft, site.source, np.reciprocal(own))
        return own[site.source.rows], centre

    def _correction(self, old: Site, new: Site, moments: Moments) -> Adjust:
        """Moves rows so that they undo the part of the drift that their input predicts."""
        exact, rounded = self.exact[old.x], self.rounded[new.x]
        before, after = self.exact.get(old.residual), self.rounded.get(new.residual)
        if before is None or after is None:
            mend = moments.regress(lambda tokens: exact[tokens] - rounded[tokens], new.x.width)
            return lambda rows, part: rows + rows @ mend.T

        weight = Matrix.of(old.weights[0], new.weights[0]).rows()

        def drift(tokens: slice) -> Floats:
            shortfall = moments.multiply(exact[tokens] - rounded[tokens], weight)
            shortfall += before[tokens] - after[tokens]
            return shortfall

        change = moments.regress(drift, len(weight))
        return lambda rows, part: rows + change.T[part]

    def _fit_experts(self, old: Site, new: Site, x: Floats, choices: NDArray[np.int32]) -> None:
        """The two models may choose different experts, so these are fitted without correction."""
        for expert in range(new.weights[0].shape[0]):
            tokens, slots = np.nonzero(choices == expert)
            pairs = zip(old.weights, new.weights, strict=True)
            matrices, curvatures = [Matrix.of(*pair, expert) for pair in pairs], {}
            if len(tokens) >= _FEWEST_TOKENS:
                moments = Moments(x[tokens, slots] if x.ndim == 3 else x[tokens], self.rounder.pool)
                curvatures = {size: moments.curvature(size) for size in {m.group for m in matrices}}
            for matrix in matrices:
                self.rounder.fill(matrix, curvatures.get(matrix.group))
