"""Pages of attention state. They are cut from larger slabs, so that huge pages cover them."""

from prism.backends.cpu.memory import allocate
from prism.formats.fields import Bytes

_SLAB_BYTES = 64 << 20


class PageStore:
    """Pages that nothing refers to are used again, so memory stays at its high-water mark."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self.spare: list[Bytes] = []

    def take(self) -> "CpuPage":
        """Its contents are arbitrary."""
        if not self.spare:
            count = _SLAB_BYTES // max(self._page_bytes, 1 << 16) + 1
            slab = allocate(count * self._page_bytes, huge_pages=True)
            self.spare.extend(slab.reshape(count, self._page_bytes)[::-1])
        return CpuPage(self, self.spare.pop())


class CpuPage:
    def __init__(self, store: PageStore, memory: Bytes) -> None:
        self._store, self._memory = store, memory
        self.address: int = memory.ctypes.data

    def copy(self) -> "CpuPage":
        page = self._store.take()
        page._memory[:] = self._memory
        return page

    def __del__(self) -> None:
        self._store.spare.append(self._memory)
