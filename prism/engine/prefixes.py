"""The memory of finished sequences and snapshots, so that a later prompt need not repeat work."""

from collections import Counter
from typing import Generic

from prism.backends.interface import P, Store
from prism.engine.ledger import Lease, Ledger
from prism.engine.memory import Memory

MAX_KEPT = 64
SHARE_OF_ROOM = 0.25
"""So that a model does not come to fill the machine just because it may."""
_ALWAYS_KEPT = 3
"""The latest sequence and its snapshots go only when a request needs their room."""
_STRIDE = 256


class Prefixes(Generic[P]):
    def __init__(self, ledger: Ledger[P]) -> None:
        self._ledger = ledger
        self.kept: dict[Memory[P], list[int]] = {}
        """Each memory with its tokens, the least recently used first."""

    def keep(self, memory: Memory[P], tokens: list[int]) -> None:
        tokens = tokens[: memory.length]
        self.kept = {
            older: known
            for older, known in self.kept.items()
            if memory.resumes_at(common_length(known, tokens)) < len(known)
        }
        self.kept[memory] = tokens
        for _ in range(len(self.kept) - self._affordable()):
            self.evict()

    def touch(self, memory: Memory[P]) -> None:
        if memory in self.kept:
            self.kept[memory] = self.kept.pop(memory)

    def evict(self) -> bool:
        if not self.kept:
            return False
        del self.kept[next(iter(self.kept))]
        return True

    def _affordable(self) -> int:
        """How many of the most recent may stay. A page that they share counts once."""
        if not self._ledger.fits(self._ledger.counts, SHARE_OF_ROOM):
            seen, counts = set[Lease[P]](), Counter[Store]()
            for place, memory in enumerate(reversed(self.kept)):
                counts.update(lease.store for lease in memory.leases() - seen)
                seen |= memory.leases()
                if not self._ledger.fits(counts, SHARE_OF_ROOM):
                    return min(max(place, _ALWAYS_KEPT), MAX_KEPT)
        return MAX_KEPT


def common_length(these: list[int], those: list[int]) -> int:
    start, end = 0, min(len(these), len(those))
    while start < end and these[start : start + _STRIDE] == those[start : start + _STRIDE]:
        start += _STRIDE
    return next((at for at in range(start, end) if these[at] != those[at]), end)
