"""Run GGUF language models on a CPU.

with prism.load("HuggingFaceTB/SmolLM2-360M-Instruct") as model:
    print(model.chat([{"role": "user", "content": "Hello"}]).text)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prism.errors import ContextError, ModelError, PrismError, PrismWarning, RequestError

if TYPE_CHECKING:
    from prism.conversion import CachedModel, cached_models, convert, remove_model
    from prism.engine.options import ChatOptions, Options
    from prism.engine.pooling import Pooling
    from prism.engine.results import Completion, Logprob, Piece, Usage
    from prism.evaluation import Perplexity
    from prism.inspection import Inspection, inspect, load_tokenizer
    from prism.loading import load
    from prism.model import Model, Status
    from prism.quantization import quantize
    from prism.text import Tokenizer
    from prism.text.fragments import ToolCall

__version__ = "0.1.0"
__all__ = [
    "CachedModel",
    "ChatOptions",
    "Completion",
    "ContextError",
    "Inspection",
    "Logprob",
    "Model",
    "ModelError",
    "Options",
    "Perplexity",
    "Piece",
    "Pooling",
    "PrismError",
    "PrismWarning",
    "RequestError",
    "Status",
    "Tokenizer",
    "ToolCall",
    "Usage",
    "cached_models",
    "convert",
    "inspect",
    "load",
    "load_tokenizer",
    "quantize",
    "remove_model",
]

# Lightest first. Each is imported only when a name is needed, so `prism --help` is quick.
_HOMES = ("conversion", "inspection", "engine.results", "model", "loading", "quantization")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"prism.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'prism' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
