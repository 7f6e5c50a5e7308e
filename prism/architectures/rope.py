"""From a file's rope settings to the frequency of each pair."""

import math

import numpy as np

from prism.architectures.parameters import Parameters
from prism.errors import ModelError
from prism.graph import ops


def read_rope(parameters: Parameters, head_width: int, context: int, interleaved: bool) -> ops.Rope:
    width = parameters.count("rope.dimension_count", head_width)
    if width % 2 or width > head_width:
        raise ModelError(f"rope cannot turn {width} dimensions of a head of {head_width}")
    pairs = np.arange(width // 2)
    base = parameters.real("rope.freq_base", 10000)
    frequencies = base ** (-2 * pairs / width)

    kind = parameters.metadata.text(parameters.key("rope.scaling.type"), "linear")
    factor = parameters.real("rope.scaling.factor", parameters.real("rope.scale_linear", 1))
    magnitude = parameters.real("rope.scaling.attn_factor", 1)
    original = parameters.count(
        "rope.scaling.original_context_length", parameters.count("context_length")
    )

    divisors = "rope_freqs.weight"
    if kind == "longrope":
        divisors, spare = "rope_factors_short.weight", "rope_factors_long.weight"
        if context > original:
            divisors, spare = spare, divisors
        parameters.values(spare, len(pairs))
    if divisors in parameters or kind == "longrope":
        with np.errstate(all="ignore"):
            frequencies /= parameters.values(divisors, len(pairs))

    if kind in ("linear", "longrope"):
        frequencies /= factor
    elif kind == "yarn" and base > 1:

        def pair_with(turns: float) -> float:
            """The pair that turns this often over the original context."""
            return width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

        # Fast pairs keep their frequency, slow ones are stretched, and a ramp joins the two.
        low = max(0, np.floor(pair_with(parameters.real("rope.scaling.yarn_beta_fast", 32))))
        high = np.ceil(pair_with(parameters.real("rope.scaling.yarn_beta_slow", 1)))
        ramp = np.clip((pairs - low) / max(min(width - 1, high) - low, 0.001), 0, 1)
        frequencies *= 1 - ramp + ramp / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        _refuse_other_yarn_settings(parameters)
    elif kind != "none":
        raise ModelError(f"rope scaling {kind!r} with base {base:g} is not supported")

    if not np.isfinite(frequencies).all():
        raise ModelError(f"tensor {divisors!r} gives rope frequencies that are not finite")
    return ops.Rope(tuple(frequencies.tolist()), interleaved, magnitude)


def _refuse_other_yarn_settings(parameters: Parameters) -> None:
    neutral = {"yarn_log_multiplier": (0,), "yarn_ext_factor": (-1, 1), "yarn_attn_factor": (1,)}
    for name, values in neutral.items():
        key = parameters.key(f"rope.scaling.{name}")
        if (value := parameters.metadata.real(key, values[0])) not in values:
            raise ModelError(f"{key} is {value:g}, which prism does not apply")
