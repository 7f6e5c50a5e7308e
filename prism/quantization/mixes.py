"""Which type each tensor gets. The choices are llama.cpp's, so the sizes are too."""

import math
import re
from dataclasses import dataclass

from prism.errors import RequestError
from prism.formats import FORMATS, Format
from prism.gguf import GgufFile, TensorInfo

MIXES = {
    "Q8_0": 7, "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16, "Q5_1": 9, "Q5_0": 8,
    "Q4_K_M": 15, "Q4_K_S": 14, "Q4_1": 3, "Q4_0": 2, "IQ4_NL": 25, "IQ4_XS": 30,
    "Q3_K_L": 13, "Q3_K_M": 12, "Q3_K_S": 11, "Q2_K": 10, "Q2_K_S": 21, "Q2_0": 41,
}  # fmt: skip
"""Each with its `general.file_type`."""

_FALLBACKS = {
    "Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "IQ4_XS": "IQ4_NL",
    "Q3_K": "Q4_0", "Q2_K": "Q4_0", "Q2_0": "Q4_0",
}  # fmt: skip
_KEPT = re.compile(
    r"_norm\.|ffn_gate_inp\.|per_layer_model_proj|position_embd|token_types|conv1d|\.conv\."
)
_VALUES = re.compile(r"\.attn_(v|qkv|qkv_gate)\.weight")
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight")


def find_mix(name: object) -> str:
    mix = name.upper() if isinstance(name, str) else ""
    mix = mix if mix in MIXES else f"{mix}_M"
    if mix not in MIXES:
        raise RequestError(f"prism quantises to {', '.join(MIXES)}, but not to {name!r}.")
    return mix


def choose_formats(file: GgufFile, mix: str, calibrated: bool) -> dict[str, Format]:
    """For every tensor, in the file's order."""
    chooser = _Chooser(file, mix, calibrated)
    return {name: chooser.format(tensor) for name, tensor in file.tensors.items()}


@dataclass
class _Chooser:
    file: GgufFile
    mix: str
    calibrated: bool

    def __post_init__(self) -> None:
        self.base = re.sub("(?<=_K)_[SML]$", "", self.mix)
        self.layers, self.experts = self.setting("block_count"), self.setting("expert_count")
        heads = self.setting("attention.head_count")
        kv_heads = self.setting("attention.head_count_kv", heads)
        self.shares_values = kv_heads > 0 and heads >= 4 * kv_heads
        self.is_70b = self.layers == 80 and heads != kv_heads
        self.values = sorted(filter(_VALUES.search, self.file.tensors), key=_layer)

    def setting(self, name: str, default: int = 0) -> int:
        """The first layer's, if each has its own."""
        metadata = self.file.metadata
        value = metadata.get(f"{metadata['general.architecture']}.{name}", default)
        return int(value if isinstance(value, int) else value[0])

    def format(self, tensor: TensorInfo) -> Format:
        name, (*rows, width) = tensor.name, tensor.shape
        if math.prod(rows) <= 1 or not name.endswith(".weight") or _KEPT.search(name):
            return tensor.format
        kind = self.kind(name, width) or self.base
        choices = (FORMATS[x] for x in (kind, _FALLBACKS.get(kind, kind), "F16"))
        return next(format for format in choices if width % format.weights == 0)

    def kind(self, name: str, width: int) -> str | None:
        """The type that a sensitive tensor gets in place of the mix's own."""
        is_tied = "output.weight" not in self.file.tensors
        if name == "output.weight" or (is_tied and name in _TABLES):
            return "Q8_0" if self.base == "Q8_0" else "Q6_K"
        if name in _TABLES:
            return "Q4_K" if self.mix == "Q2_0" else None
        if self.experts == 8 and (name in self.values or name.endswith(".attn_k.weight")):
            return "Q8_0"
        if name in self.values:
            kind = self.value_kind(self.values.index(name))
            return "Q5_K" if self.is_70b and (kind or self.base) in ("Q3_K", "Q4_K") else kind
        if ".ffn_down" in name:
            return self.down_kind(_layer(name))
        if name.endswith(".attn_output.weight"):
            if self.experts != 8:
                return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.mix)
            if self.mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"):
                return "Q5_K"
        return None

    def value_kind(self, index: int) -> str | None:
        match self.mix:
            case "Q2_K" | "Q2_K_S" if self.shares_values:
                return "Q4_K"
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if index < 2 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if self.shares_values:
                return "Q5_K"
            case "Q4_K_S" if index < 4:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if _gets_more_bits(index, len(self.values)):
                return "Q6_K"
        return None

    def down_kind(self, layer: int) -> str | None:
        is_early = layer < self.layers // 8
        match self.mix:
            case "Q2_K":
                return "Q3_K"
            case "Q2_K_S" if is_early:
                return "Q4_K"
            case "Q3_K_M":
                return "Q5_K" if layer < self.layers // 16 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "Q4_K_S" if is_early:
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if is_early and not self.calibrated:
                return "Q5_K"
            case "Q4_0" | "Q5_0" if is_early and self.calibrated:
                return self.mix.replace("_0", "_1")
            case "Q4_K_M" | "Q5_K_M" if _gets_more_bits(layer, self.layers):
                return "Q6_K"
        return None


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and last eighths, and every third between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _layer(name: str) -> int:
    return int(name.split(".")[1])
