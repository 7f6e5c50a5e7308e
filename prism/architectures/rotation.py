"""`prism.hadamard.*`: weights that were stored in a rotated basis, to quantise them better.

With signs s and the Hadamard transform H, such a weight multiplies H(s * x) instead of x.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from prism.architectures.parameters import Parameters
from prism.errors import ModelError
from prism.gguf import Metadata
from prism.graph import Tensor, ops

_PREFIX = "prism.hadamard."
_CHOICES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
}
_KEYS = {
    *_CHOICES,
    *("version", "tied_output", "block_size", "sign_widths", "sign_values"),
    *("weight_names", "inverse_weight_names", "gdn_v_grouped"),
}
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
_KINDS = "attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
_WEIGHTS = rf"(output|blk\.\d+\.({_KINDS}))\.weight"
_EMBEDDING = "token_embd.weight"


@dataclass(frozen=True)
class Rotation:
    """By default, no weight is rotated."""

    weights: frozenset[str] = frozenset()
    run: int = 1
    signs: dict[int, Tensor] | None = None
    """By width. None stands for all ones."""
    value_heads: tuple[int, int] | None = None
    """Their number and that of their keys, if `ssm_out` takes the heads of each key together."""
    _rotated: dict[Tensor, Tensor] = field(default_factory=dict)

    def input_for(self, weight: str, x: Tensor) -> Tensor:
        """x in the basis of a weight. Weights with the same input share one transform."""
        if weight not in self.weights:
            return x
        if self.value_heads and weight.endswith(".ssm_out.weight"):
            x = _group_by_key(x, *self.value_heads)
        if x not in self._rotated:
            self._rotated[x] = ops.hadamard(x, self.run, self._signs_for(weight, x.width))
        return self._rotated[x]

    def restore(self, table: str, rows: Tensor) -> Tensor:
        """Rows of a table in the plain basis. H is its own inverse, so only the order changes."""
        if table not in self.weights:
            return rows
        signs = self._signs_for(table, rows.width)
        rows = ops.hadamard(rows, self.run)
        return ops.multiply(rows, signs) if signs else rows

    def _signs_for(self, weight: str, width: int) -> Tensor | None:
        if width % self.run:
            raise _refusal("block_size", f"does not divide {width}, the width of {weight!r}")
        if self.signs and width not in self.signs:
            raise _refusal("sign_widths", f"lacks {width}, the width of {weight!r}")
        return self.signs[width] if self.signs else None


def read_rotation(parameters: Parameters) -> Rotation:
    metadata = parameters.metadata
    keys = [key for key in metadata if key.startswith("prism.")]
    if not keys:
        return Rotation()
    if unknown := [key for key in keys if key.removeprefix(_PREFIX) not in _KEYS]:
        raise ModelError(f"the file sets {unknown[0]!r}, which prism does not apply")
    version = metadata.integer(_PREFIX + "version")
    if version not in (1, 2):
        raise _refusal("version", f"is {version}, but must be 1 or 2")
    if parameters.architecture not in _ARCHITECTURES:
        raise _refusal("version", f"is set, but {parameters.architecture} cannot be rotated")
    for key, choices in _CHOICES.items():
        if (value := metadata.text(_PREFIX + key)) not in choices:
            raise _refusal(key, f"is {value!r}, but must be {' or '.join(map(repr, choices))}")
    run = metadata.integer(_PREFIX + "block_size")
    if run <= 0 or run.bit_count() != 1:
        raise _refusal("block_size", f"is {run}, but must be a power of two")
    heads = parameters.whole("ssm.time_step_rank"), parameters.whole("ssm.group_count")
    value_heads = heads if metadata.flag(_PREFIX + "gdn_v_grouped", False) else None

    weights = _read_names(parameters, "weight_names", _WEIGHTS)
    if not weights:
        raise _refusal("weight_names", "is missing or empty")
    tables = _read_names(parameters, "inverse_weight_names", re.escape(_EMBEDDING))
    _check_head(parameters, version, rotated_embedding=bool(tables))
    explicit = metadata.text(_PREFIX + "sign_mode") == "explicit"
    signs = _read_signs(metadata, run) if explicit else None
    return Rotation(weights | tables, run, signs, value_heads)


def _group_by_key(x: Tensor, heads: int, key_heads: int) -> Tensor:
    order = sorted(range(heads), key=lambda head: head % key_heads)
    return ops.merge_heads(ops.reorder_heads(ops.split_heads(x, heads), order))


def _read_names(parameters: Parameters, key: str, allowed: str) -> frozenset[str]:
    names = Counter(parameters.metadata.texts(_PREFIX + key, ()))
    for name, count in names.items():
        if count > 1:
            raise _refusal(key, f"repeats {name!r}")
        if name not in parameters:
            raise _refusal(key, f"lists {name!r}, which the file lacks")
        if not re.fullmatch(allowed, name):
            raise _refusal(key, f"cannot list {name!r}")
    return frozenset(names)


def _check_head(parameters: Parameters, version: int, rotated_embedding: bool) -> None:
    """Version 2 is for a head that is the rotated embedding, and for nothing else."""
    if parameters.metadata.flag(_PREFIX + "tied_output", False) != (version == 2):
        raise _refusal("tied_output", "must be true in version 2 and false in version 1")
    tied = "output.weight" not in parameters
    if version == 1 and tied and rotated_embedding:
        raise _refusal("version", "is 1, but a head tied to a rotated embedding needs 2")
    if version == 2 and not tied:
        raise _refusal("version", "is 2, but the file has an 'output.weight'")
    if version == 2 and not rotated_embedding:
        raise _refusal("version", "is 2, but the embedding is not rotated")


def _read_signs(metadata: Metadata, run: int) -> dict[int, Tensor]:
    widths = metadata.array(_PREFIX + "sign_widths").tolist()
    values = metadata.array(_PREFIX + "sign_values")
    if not widths or len(set(widths)) < len(widths):
        raise _refusal("sign_widths", "is empty or repeats a width")
    for width in widths:
        if type(width) is not int or width <= 0 or width % run:
            raise _refusal("sign_widths", f"holds {width}, not a positive multiple of {run}")
    if len(values) != sum(widths):
        raise _refusal("sign_values", f"holds {len(values)} signs, but must hold {sum(widths)}")
    if not np.isin(values, (-1, 1)).all():
        raise _refusal("sign_values", "must hold only 1 and -1")
    return {
        width: ops.constant(values[end - width : end], "signs")
        for width, end in zip(widths, accumulate(widths), strict=True)
    }


def _refusal(key: str, reason: str) -> ModelError:
    return ModelError(f"{_PREFIX}{key} {reason}")
