"""GGUF files: reading them, and fetching them from the Hugging Face Hub."""

from prism.gguf.file import GgufFile, TensorInfo, read_gguf
from prism.gguf.mapping import release_pages
from prism.gguf.metadata import Metadata

__all__ = ["GgufFile", "Metadata", "TensorInfo", "read_gguf", "release_pages"]
