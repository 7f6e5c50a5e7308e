"""Counts the pages that exist, so that they never outgrow any device's room."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Generic

from prism.backends.interface import P, Program, Store
from prism.errors import PrismError

Counts = Mapping[Store, int]


class NoRoom(PrismError):
    """Another page would pass the memory limit."""


class Ledger(Generic[P]):
    def __init__(self, program: Program[P]) -> None:
        self._program = program
        self.counts: Counter[Store] = Counter()
        self.reclaim: Callable[[], bool] = lambda: False
        """Asked to let go of something when room is short. False if there is nothing left."""

    def fits(self, counts: Counts, share: float = 1) -> bool:
        return all(room.size(counts) <= share * room.nbytes for room in self._program.rooms)

    def new(self, store: Store) -> "Lease[P]":
        self.make_room(store)
        return Lease(self, store, self._program.new_page(store))

    def make_room(self, store: Store) -> None:
        while not self.fits(self.counts + Counter([store])):
            if not self.reclaim():
                raise NoRoom("the memory limit leaves no room for this request")


class Lease(Generic[P]):
    """A page, which counts for as long as any sequence holds this object."""

    def __init__(self, ledger: Ledger[P], store: Store, page: P) -> None:
        self._ledger, self.store, self.page = ledger, store, page
        ledger.counts[store] += 1

    def copy(self) -> "Lease[P]":
        self._ledger.make_room(self.store)
        return Lease(self._ledger, self.store, self.page.copy())

    def __del__(self) -> None:
        self._ledger.counts[self.store] -= 1
