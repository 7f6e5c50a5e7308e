"""From logits to a token: bias, penalties, top-k, top-p, min-p, and last the temperature."""

import math
import random
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from prism.engine.options import Settings
from prism.errors import ModelError, RequestError
from prism.formats.fields import Floats

_COLUMNS = 1024
_COLDEST = 1e-200
"""Dividing by less could overflow, and would change nothing."""
_NOT_FINITE = "the model gave logits that are not finite; its file may be damaged"


class Sampler:
    """Each token takes one random number, so that depends only on the seed and its index."""

    def __init__(self, settings: Settings, banned: Collection[int] = ()) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        bias = {**settings.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)

    @property
    def candidates(self) -> int:
        """How many of the highest logits are enough to choose from, or 0 if all are needed."""
        settings = self._settings
        count = 1 if settings.temperature <= 0 else settings.top_k
        penalties = (
            settings.repeat_penalty - 1,
            settings.presence_penalty,
            settings.frequency_penalty,
        )
        if count <= 0 or min(penalties) < 0 or (self._bias > 0).any():
            return 0
        return count + len(self._bias) + any(penalties) * settings.repeat_last_n

    def sample(self, logits: Floats, history: Sequence[int]) -> int:
        """Overwrites `logits`. The history includes the prompt."""
        if len(self._biased):
            logits[self._biased] += self._bias
        penalise(logits, history, self._settings)
        temperature = self._settings.temperature
        if temperature <= 0:
            best = int(logits.argmax())
            _require_choice(logits[best])
            return best
        tokens = survivors(logits, self._settings)
        values = logits[tokens].astype(np.float64)
        totals = np.exp((values - values.max()) / max(temperature, _COLDEST)).cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])


def require_finite(logits: Floats) -> None:
    if not math.isfinite(logits.max()):
        raise ModelError(_NOT_FINITE)


def _require_choice(peak: float) -> None:
    if peak == -math.inf:
        raise RequestError("logit_bias rules out every token that may come next")
    if not math.isfinite(peak):
        raise ModelError(_NOT_FINITE)


def penalise(logits: Floats, history: Sequence[int], settings: Settings) -> None:
    repeat, window = settings.repeat_penalty, settings.repeat_last_n
    if not window or (
        repeat == 1 and not (settings.presence_penalty or settings.frequency_penalty)
    ):
        return
    tokens, counts = np.unique(history[-window:], return_counts=True)
    seen = logits[tokens]
    seen = np.where(seen > 0, seen / repeat, seen * repeat)
    logits[tokens] = seen - settings.presence_penalty - counts * settings.frequency_penalty


def survivors(logits: Floats, settings: Settings) -> NDArray[np.intp]:
    """The tokens that pass top-k, top-p and min-p. The best always does."""
    has_top = 0 < settings.top_k < len(logits)
    tokens = np.sort(highest(logits, settings.top_k)) if has_top else np.arange(len(logits))
    values = logits if len(tokens) == len(logits) else logits[tokens]
    _require_choice(peak := values.max(initial=-math.inf))
    weights = np.exp(values - peak)
    total = weights.sum(dtype=np.float64)
    # Tokens below the second bound cannot be in the nucleus, so they need not be sorted.
    floor = max(settings.min_p, (1 - settings.top_p) * total / len(tokens))
    kept = np.flatnonzero(weights >= min(floor, 1))
    if settings.top_p < 1:
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[
            : weights[kept].cumsum(dtype=np.float64).searchsorted(settings.top_p * total) + 1
        ]
    return tokens[kept]


def highest(logits: Floats, count: int) -> NDArray[np.intp]:
    """Best first, and the lower token first in a tie. None that is ruled out, but any NaN."""
    floor, end = np.finfo(np.float32).min, len(logits) // _COLUMNS * _COLUMNS
    if count < _COLUMNS <= end:
        # One pass finds a floor that `count` logits reach, and the few columns where they lie.
        peaks = logits[:end].reshape(-1, _COLUMNS).max(axis=0)
        floor = max(floor, np.partition(peaks, -count)[-count])
        tokens = (np.arange(0, end, _COLUMNS)[:, None] + (~(peaks < floor)).nonzero()[0]).ravel()
        tokens = np.concatenate([tokens, np.arange(end, len(logits))])
    else:
        tokens = np.arange(len(logits))
    tokens = tokens[~(logits[tokens] < floor)]
    order = np.fmax(-logits[tokens], -math.inf).argsort(kind="stable")
    best: NDArray[np.intp] = tokens[order[:count]]
    return best
