"""Zeroed memory that costs nothing until it is touched."""

import contextlib
import mmap
import sys
from typing import Any

import numpy as np

from prism.errors import PrismError
from prism.formats.fields import Bytes
from prism.graph import BufferType

BUFFERS = BufferType(alignment=64)
_HUGE_PAGE = 2 << 20


def allocate(nbytes: int, huge_pages: bool = False) -> Bytes:
    """Huge pages spare TLB misses and faults, but are committed 2 MiB at a time."""
    huge_pages = huge_pages and nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    size = max(nbytes, 1) + huge_pages * _HUGE_PAGE
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size)
        else:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise PrismError(f"out of memory: could not get {nbytes:,} more bytes") from error
    memory, start = np.frombuffer(mapping, np.uint8), 0
    if huge_pages:
        start = -memory.ctypes.data % _HUGE_PAGE
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // _HUGE_PAGE * _HUGE_PAGE)
    return memory[start : start + nbytes]


def discard(memory: Bytes) -> None:
    """Lets the system have back a part of what `allocate` gave. Its contents become arbitrary."""
    if hasattr(mmap, "MADV_DONTNEED") and memory.size >= 2 * mmap.PAGESIZE:
        whole: Any = memory.base
        start = round_up(memory.ctypes.data - whole.ctypes.data, mmap.PAGESIZE)
        end = (memory.ctypes.data - whole.ctypes.data + memory.size) // mmap.PAGESIZE
        whole.base.obj.madvise(mmap.MADV_DONTNEED, start, end * mmap.PAGESIZE - start)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
