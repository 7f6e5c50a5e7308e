"""Pages of attention state. They are cut from larger slabs, so that huge pages cover them."""

from prism.backends.cpu.memory import allocate, discard
from prism.formats.fields import Bytes

_SLAB_BYTES = 64 << 20


class PageStore:
    """One page that nothing refers to stays ready. The others' memory goes back to the system."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._ready: list[Bytes] = []
        self._untouched: list[Bytes] = []

    def take(self) -> "CpuPage":
        """Its contents are arbitrary."""
        if not (self._ready or self._untouched):
            count = _SLAB_BYTES // max(self._page_bytes, 1 << 16) + 1
            slab = allocate(count * self._page_bytes, huge_pages=True)
            self._untouched.extend(slab.reshape(count, self._page_bytes)[::-1])
        return CpuPage(self, (self._ready or self._untouched).pop())

    def give_back(self, memory: Bytes) -> None:
        if self._ready:
            discard(memory)
        (self._untouched if self._ready else self._ready).append(memory)


class CpuPage:
    def __init__(self, store: PageStore, memory: Bytes) -> None:
        self._store, self._memory = store, memory
        self.address: int = memory.ctypes.data

    def copy(self) -> "CpuPage":
        page = self._store.take()
        page._memory[:] = self._memory
        return page

    def __del__(self) -> None:
        self._store.give_back(self._memory)
