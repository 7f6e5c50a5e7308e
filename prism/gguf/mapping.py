"""Read-only memory maps of files."""

import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from prism.errors import ModelError, PrismError


class FileMapping(mmap.mmap):
    """A map whose pages can be dropped safely, because the file still holds them."""


@dataclass(frozen=True)
class Stamp:
    """A file as it was when it was mapped."""

    path: Path
    status: os.stat_result

    def require_unchanged(self) -> None:
        """A map follows its file: it shows new bytes, and kills a reader of those that are gone.

        Removing the file, or moving another to its name, does no harm.
        """
        try:
            then, now = self.status, self.path.stat()
        except OSError:
            return
        is_changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if is_changed and os.path.samestat(then, now):
            raise PrismError(
                f"{self.path} was changed after it was loaded. Load it again. "
                "To replace a model that is in use, move the new file over it."
            )


def map_file(path: Path) -> FileMapping:
    """Map a whole file. It is unmapped when the last view of it is gone."""
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a directory, not a model file.")
        if not S_ISREG((status := path.stat()).st_mode):
            raise ModelError(f"{path} is a pipe or a device. Save the model as a file first.")
        if status.st_size == 0:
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
