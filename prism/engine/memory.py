"""What a model remembers of one sequence, in each kind of page that its layers need."""

from typing import Generic

from prism.backends.interface import PAGE, Needs, P, Program, Span, Store

RECURRENT_TOKENS = 1024
"""About how many positions of attention state take the room of one recurrent page."""


class Memory(Generic[P]):
    """Takes no page until a step needs it."""

    def __init__(self, program: Program[P], needs: Needs) -> None:
        self._program, self._needs = program, needs
        self._length = 0
        self._pages: list[P] = []
        self._window_pages: list[P | None] = []
        self._dropped = 0
        self._recurrent: P | None = None

    @property
    def size(self) -> int:
        """The room that it takes, in positions."""
        return PAGE * len(self._pages) + RECURRENT_TOKENS * self._needs.recurrent

    def span(self, count: int) -> Span[P]:
        """Makes room for the next positions. They count only after `advance`."""
        new_page = self._program.new_page
        while PAGE * len(self._pages) < self._length + count:
            self._pages.append(new_page())
        while self._needs.window and len(self._window_pages) < len(self._pages):
            self._window_pages.append(new_page(Store.WINDOW))
        if self._needs.recurrent and self._recurrent is None:
            self._recurrent = new_page(Store.RECURRENT)
        return Span(self._length, count, self._pages, self._window_pages, self._recurrent)

    def advance(self, count: int) -> None:
        self._length += count
        while self._dropped < self._out_of_sight(self._length):
            self._window_pages[self._dropped] = None
            self._dropped += 1

    def resumes_at(self, position: int) -> bool:
        """Whether it still holds all that a token at this position would see."""
        if self._needs.recurrent:
            return position == self._length
        return self._dropped <= self._out_of_sight(position)

    def fork(self, position: int) -> "Memory[P]":
        """A memory of what came before a position that this one `resumes_at`, free to extend."""
        fork = Memory(self._program, self._needs)
        whole, rest = divmod(position, PAGE)
        fork._pages, fork._window_pages = self._pages[:whole], self._window_pages[:whole]
        if rest:
            fork._pages.append(self._pages[whole].copy())
            fork._window_pages += map(_copy, self._window_pages[whole : whole + 1])
        fork._recurrent = _copy(self._recurrent)
        fork.advance(position)
        return fork

    def _out_of_sight(self, position: int) -> int:
        """How many window pages neither this position nor any later one can see."""
        window = self._needs.window
        return max(position + 1 - window, 0) // PAGE if window else 0


def _copy(page: P | None) -> P | None:
    return None if page is None else page.copy()
