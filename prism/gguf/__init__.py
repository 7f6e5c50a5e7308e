"""GGUF files: reading them, and fetching them from the Hugging Face Hub."""

from prism.gguf.file import GgufFile, TensorInfo, read_gguf
from prism.gguf.mapping import Stamp, release_pages
from prism.gguf.metadata import Metadata

__all__ = ["GgufFile", "Metadata", "Stamp", "TensorInfo", "read_gguf", "release_pages"]
