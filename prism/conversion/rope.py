"""Carries a checkpoint's rotary embedding, and its scaling, over to GGUF."""

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from prism.conversion.checkpoint import as_settings, require, unsupported
from prism.errors import ModelError
from prism.formats.fields import Floats
from prism.gguf import Metadata

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def write_rope(config: Metadata, writer: GGUFWriter, head: int) -> dict[str, Floats]:
    """Write the settings for heads of `head` values, and return any tensors that they need."""
    # Older configs keep some of these at the top level, and the rest in `rope_scaling`.
    nested = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise unsupported(f"the rope settings {nested!r}")
    if head % 2:
        raise unsupported(f"a checkpoint whose heads have the odd size {head}")
    rope = as_settings({**config, **as_settings(nested)})
    require(rope, partial_rotary_factor=1, rope_interleaved=False, mrope_section=None)
    base = rope.real("rope_theta", 10000.0)
    if not (base > 0 and rope.real("factor", 1.0) > 0):
        raise ModelError("The model's 'rope_theta' and rope scaling 'factor' must be positive.")
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(base)

    match rope.text("rope_type", rope.text("type", "default")):
        case "default":
            pass
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.real("factor"))
        case "yarn":
            # GGUF has keys for some of these, but llama.cpp does not apply them to these families.
            require(rope, beta_fast=32, beta_slow=1, truncate=True, extrapolation_factor=1)
            require(rope, attention_factor=None, attn_factor=1, mscale=None, mscale_all_dim=None)
            context = rope.integer(_ORIGINAL_CONTEXT, rope.integer("max_position_embeddings"))
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope.real("factor"))
            writer.add_rope_scaling_orig_ctx_len(context)
        case "llama3" if writer.arch == "llama":
            return {"rope_freqs.weight": _llama3_divisors(rope, base, head)}
        case other:
            raise unsupported(f"a {writer.arch} checkpoint with {other!r} rope scaling")
    return {}


def _llama3_divisors(rope: Metadata, base: float, head: int) -> Floats:
    """Slow frequencies are divided by the factor, fast ones stay, and those between are blended."""
    frequencies = base ** -(np.arange(0, head, 2) / head)
    turns = rope.integer(_ORIGINAL_CONTEXT) * frequencies / (2 * np.pi)
    bounds = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    scales = np.interp(turns, bounds, (1 / rope.real("factor"), 1))
    return (1 / scales).astype(np.float32)
