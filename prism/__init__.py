"""Run GGUF language models on a CPU."""

from prism.errors import PrismError, PrismWarning

__version__ = "0.1.0"
__all__ = ["PrismError", "PrismWarning"]
