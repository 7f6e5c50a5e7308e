"""The model families that can be converted.

A family is a function that writes a config's settings as GGUF metadata and returns the recipe for
its tensors.
"""

from collections.abc import Callable

from gguf import GGUFWriter

from prism.conversion.checkpoint import unsupported
from prism.conversion.families import bert, gemma3, gpt2, llama
from prism.conversion.recipe import Recipe
from prism.gguf import Metadata

_FAMILIES: dict[str, tuple[str, Callable[[Metadata, GGUFWriter], Recipe]]] = {
    "LlamaForCausalLM": ("llama", llama.llama),
    "MistralForCausalLM": ("llama", llama.mistral),
    "Qwen2ForCausalLM": ("qwen2", llama.qwen2),
    "Qwen3ForCausalLM": ("qwen3", llama.qwen3),
    "Gemma3ForCausalLM": ("gemma3", gemma3.gemma3),
    "Gemma3ForConditionalGeneration": ("gemma3", gemma3.text_part),
    "GPT2LMHeadModel": ("gpt2", gpt2.gpt2),
    "BertModel": ("bert", bert.bert),
    "BertForMaskedLM": ("bert", bert.bert),
}


def plan_conversion(config: Metadata) -> tuple[GGUFWriter, Recipe]:
    """A writer that holds the model's settings, and the recipe for its tensors."""
    kind = " ".join(config.texts("architectures"))
    if kind not in _FAMILIES:
        raise unsupported(f"{kind!r} checkpoints, only {', '.join(_FAMILIES)}")
    if "quantization_config" in config:
        raise unsupported("a checkpoint that is already quantised")
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise unsupported("a checkpoint that brings its own model code")
    architecture, family = _FAMILIES[kind]
    writer = GGUFWriter(None, architecture)
    return writer, family(config, writer)
