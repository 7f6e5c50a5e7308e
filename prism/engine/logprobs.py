"""How likely the model finds each token."""

import math

import numpy as np

from prism.engine.results import Logprob
from prism.engine.sampling import highest, require_finite
from prism.formats.fields import Floats


class Distribution:
    """The softmax of some logits, and its `top` likeliest tokens."""

    def __init__(self, logits: Floats, top: int) -> None:
        require_finite(logits)
        self._logits, peak = logits, float(logits.max())
        self._log_total = peak + math.log(np.exp(logits - peak).sum())
        self._top: list[int] = highest(logits, top).tolist() if top else []

    def of(self, token: int) -> Logprob:
        return Logprob(token, self._score(token), {x: self._score(x) for x in self._top})

    def _score(self, token: int) -> float:
        return float(self._logits[token]) - self._log_total
