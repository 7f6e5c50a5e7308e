"""From a file's rope settings to the frequency of each pair."""

import math

import numpy as np
from numpy.typing import NDArray

from prism.architectures.parameters import Parameters
from prism.errors import ModelError
from prism.graph import ops

_WIDTH = "rope.dimension_count"


def read_rope(parameters: Parameters, head_width: int, context: int, interleaved: bool) -> ops.Rope:
    base = parameters.real("rope.freq_base", 10000)
    frequencies = _frequencies(base, parameters.count(_WIDTH, head_width), head_width)
    kind = parameters.metadata.text(parameters.key("rope.scaling.type"), "linear")
    factor = parameters.real("rope.scaling.factor", parameters.real("rope.scale_linear", 1))
    magnitude = parameters.real("rope.scaling.attn_factor", 1)

    divisors = "rope_freqs.weight"
    # Phi's files hold the long and short factors, but do not name the kind.
    if is_long := kind == "longrope" or "rope_factors_long.weight" in parameters:
        divisors, spare = "rope_factors_short.weight", "rope_factors_long.weight"
        if context > original_context(parameters):
            divisors, spare = spare, divisors
        parameters.values(spare, len(frequencies))
    if is_long or divisors in parameters:
        with np.errstate(all="ignore"):
            frequencies /= parameters.values(divisors, len(frequencies))

    if kind in ("linear", "longrope"):
        frequencies /= factor
    elif kind == "yarn" and base > 1:
        ramp = _yarn_ramp(parameters, base, len(frequencies))
        frequencies *= 1 - ramp + ramp / factor
        magnitude *= _yarn_magnitude(parameters, factor)
    elif kind != "none":
        raise ModelError(f"rope scaling {kind!r} with base {base:g} is not supported")

    if not np.isfinite(frequencies).all():
        raise ModelError(f"tensor {divisors!r} gives rope frequencies that are not finite")
    return ops.Rope(tuple(frequencies.tolist()), interleaved, magnitude)


def read_window_rope(parameters: Parameters, head_width: int) -> ops.Rope:
    """Distances within a window never outgrow those of training, so nothing is stretched."""
    width = parameters.count(f"{_WIDTH}_swa", parameters.count(_WIDTH, head_width))
    frequencies = _frequencies(parameters.real("rope.freq_base_swa", 10000), width, head_width)
    return ops.Rope(tuple(frequencies.tolist()), interleaved=False)


def original_context(parameters: Parameters) -> int:
    """What the model was trained on before its rope was stretched."""
    trained = parameters.count("context_length")
    return parameters.count("rope.scaling.original_context_length", trained)


def _frequencies(base: float, width: int, head_width: int) -> NDArray[np.float64]:
    if width % 2 or width > head_width:
        raise ModelError(f"rope cannot turn {width} dimensions of a head of {head_width}")
    return base ** (-np.arange(0, width, 2, dtype=np.float64) / width)


def _yarn_ramp(parameters: Parameters, base: float, pairs: int) -> NDArray[np.float64]:
    """0 for fast pairs, which keep their frequency, and 1 for slow ones, which are stretched."""

    def pair_with(turns: float) -> float:
        """The pair that turns this often over the original context."""
        return pairs * math.log(original_context(parameters) / (2 * math.pi * turns), base)

    parameters.require("rope.scaling.yarn_ext_factor", -1, 1)
    low = pair_with(parameters.real("rope.scaling.yarn_beta_fast", 32))
    high = pair_with(parameters.real("rope.scaling.yarn_beta_slow", 1))
    if parameters.metadata.flag(parameters.key("rope.scaling.yarn_truncate"), True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - low) / max(high - low, 0.001), 0, 1)


def _yarn_magnitude(parameters: Parameters, factor: float) -> float:
    parameters.require("rope.scaling.yarn_attn_factor", 1)
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + growth) / (1 + growth * parameters.real("rope.scaling.yarn_log_multiplier", 0))
