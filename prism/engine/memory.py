"""What a model remembers of one sequence, in each kind of page that its layers need."""

from typing import Generic

from prism.backends.interface import PAGE, Needs, P, Span, Store
from prism.engine.ledger import Lease, Ledger


class Memory(Generic[P]):
    """Takes no page until a step needs it."""

    def __init__(self, ledger: Ledger[P], needs: Needs) -> None:
        self._ledger, self._needs = ledger, needs
        self.length = 0
        self._pages: list[Lease[P]] = []
        self._window_pages: list[Lease[P] | None] = []
        self._dropped = 0
        self._recurrent: Lease[P] | None = None
        self._before_draft: Lease[P] | None = None

    def leases(self) -> set[Lease[P]]:
        return set(filter(None, [*self._pages, *self._window_pages, self._recurrent]))

    def span(self, count: int, has_draft: bool = False) -> Span[P]:
        """Makes room for the next positions. They count only after `advance`."""
        new = self._ledger.new
        while PAGE * len(self._pages) < self.length + count:
            self._pages.append(new(Store.FULL))
        while self._needs.window and len(self._window_pages) < len(self._pages):
            self._window_pages.append(new(Store.WINDOW))
        if self._needs.recurrent:
            self._recurrent, self._before_draft = self._recurrent or new(Store.RECURRENT), None
            self._before_draft = self._recurrent.copy() if has_draft else None
        return Span(
            self.length,
            count,
            [lease.page for lease in self._pages],
            [lease.page if lease else None for lease in self._window_pages],
            self._recurrent.page if self._recurrent else None,
        )

    def advance(self, count: int, of: int) -> None:
        """Keeps the first `count` `of` a span's positions. A recurrence keeps all or none."""
        if self._before_draft and count < of:
            self._recurrent, count = self._before_draft, 0
        self._before_draft = None
        self.length += count

    def forget(self) -> None:
        """Lets go of the pages that the window has passed."""
        while self._dropped < self._out_of_sight(self.length):
            self._window_pages[self._dropped] = None
            self._dropped += 1

    def resumes_at(self, common: int) -> int:
        """Where a sequence can take over, if its first `common` tokens are this one's."""
        position = min(common, self.length)
        if self._needs.recurrent:
            return position if position == self.length else 0
        return position if self._dropped <= self._out_of_sight(position) else 0

    def fork(self, position: int) -> "Memory[P]":
        """A memory of what came before a position that this one `resumes_at`, free to extend."""
        fork = Memory(self._ledger, self._needs)
        whole, rest = divmod(position, PAGE)
        fork._pages, fork._window_pages = self._pages[:whole], self._window_pages[:whole]
        if rest:
            fork._pages.append(self._pages[whole].copy())
            fork._window_pages += map(_copy, self._window_pages[whole : whole + 1])
        fork._recurrent, fork.length = _copy(self._recurrent), position
        fork.forget()
        return fork

    def _out_of_sight(self, position: int) -> int:
        """How many window pages neither this position nor any later one can see."""
        window = self._needs.window
        return max(position + 1 - window, 0) // PAGE if window else 0


def _copy(lease: Lease[P] | None) -> Lease[P] | None:
    return lease.copy() if lease else None
