"""From the name of a model to a GGUF file: finding, downloading and converting."""

from prism.conversion.sources import convert, resolve
from prism.conversion.store import CachedModel, cached_models, remove_model

__all__ = ["CachedModel", "cached_models", "convert", "remove_model", "resolve"]
