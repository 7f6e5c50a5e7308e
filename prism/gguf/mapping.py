"""Read-only memory maps of files."""

import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from prism.errors import ModelError


class FileMapping(mmap.mmap):
    """A map whose pages can be dropped safely, because the file still holds them."""


def map_file(path: Path) -> FileMapping:
    """Map a whole file. It is unmapped when the last view of it is gone."""
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a directory, not a model file.")
        if path.stat().st_size == 0:
            raise ModelError(f"{path} is an empty file. Download it again.")
        with path.open("rb") as file:
            return FileMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


def release_pages(data: NDArray[Any]) -> None:
    """Stop counting a view of a mapped file as resident. It stays readable.

    Any other array is left alone.
    """
    owner: Any = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if sys.platform != "win32" and isinstance(owner, FileMapping) and data.size:
        origin, _ = byte_bounds(np.frombuffer(owner, np.uint8))
        start, end = (address - origin for address in byte_bounds(data))
        start -= start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)
