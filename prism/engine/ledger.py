"""Counts the pages that exist, so that they never outgrow any device's room."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Generic

from prism.backends.interface import P, Program, Store
from prism.errors import RequestError

Counts = Mapping[Store, int]


class NoRoom(RequestError):
    """Another page would pass the memory limit."""


class Ledger(Generic[P]):
    def __init__(self, program: Program[P]) -> None:
        self._program = program
        self.counts: Counter[Store] = Counter()
        self.reclaim: Callable[[], bool] = lambda: False
        """Asked to let go of something when room is short. False if there is nothing left."""

    def fits(self, counts: Counts, share: float = 1) -> bool:
        return all(room.size(counts) <= share * room.nbytes for room in self._program.rooms)

    def new(self, store: Store, original: P | None = None) -> "Lease[P]":
        if not self.make_room(store):
            raise NoRoom("the memory limit leaves no room for this request")
        page = self._program.new_page(store) if original is None else original.copy()
        return Lease(self, store, page)

    def make_room(self, *stores: Store) -> bool:
        """For the pages that exist, and one more in each of `stores`."""
        while not self.fits(self.counts + Counter(stores)):
            if not self.reclaim():
                return False
        return True


class Lease(Generic[P]):
    """A page, which counts for as long as any sequence holds this object."""

    def __init__(self, ledger: Ledger[P], store: Store, page: P) -> None:
        self._ledger, self.store, self.page = ledger, store, page
        ledger.counts[store] += 1

    def copy(self) -> "Lease[P]":
        return self._ledger.new(self.store, self.page)

    def __del__(self) -> None:
        self._ledger.counts[self.store] -= 1
