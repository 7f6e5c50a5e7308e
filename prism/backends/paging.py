"""What a backend keeps in each kind of page, and the check that a step stays within its pages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from prism.backends.interface import PAGE, Span, Store
from prism.graph import ops


class Located(NamedTuple):
    """A span, as addresses. One that is absent is 0."""

    row: int
    start: int
    end: int
    pages: list[int]
    window_pages: list[int]
    recurrent: int


class Paging:
    def __init__(self, context: int, address: Callable[[Any], int], alignment: int) -> None:
        """`address` tells where a page lies in this backend's memory."""
        self.page_bytes = dict.fromkeys(Store, 0)
        self._context, self._address, self._alignment = context, address, alignment
        self._window, self._whole = 0, False

    def reserve(self, store: Store, nbytes: int) -> int:
        """Makes room in every page of a kind, and gives the offset."""
        start = self.page_bytes[store]
        self.page_bytes[store] += nbytes + -nbytes % self._alignment
        return start

    def reserve_layer(self, op: ops.Attention, nbytes: int) -> int:
        self._window, self._whole = max(self._window, op.window), self._whole or not op.causal
        return self.reserve(Store.WINDOW if op.window else Store.FULL, nbytes)

    def locate(self, spans: Sequence[Span[Any]], tokens: int) -> Iterator[Located]:
        """Kernels check no bounds, so all that the spans need must exist."""
        if (held := sum(span.count for span in spans)) != tokens:
            raise ValueError(f"the spans hold {held} tokens, and the inputs {tokens}")
        row, sizes, address = 0, self.page_bytes, self._address
        for span in spans:
            end = span.start + span.count
            pages, passed = -(-end // PAGE), max(span.start + 1 - self._window, 0) // PAGE
            windowed = [address(page) if page else 0 for page in span.window_pages]
            if (
                not 0 <= span.start < end <= self._context
                or (sizes[Store.FULL] and len(span.pages) < pages)
                or (sizes[Store.WINDOW] and (len(windowed) < pages or 0 in windowed[passed:pages]))
                or (sizes[Store.RECURRENT] and not span.recurrent)
                or (self._whole and span.start)
            ):
                raise ValueError(
                    f"positions {span.start} to {end} lie outside the sequence's memory"
                )
            recurrent = address(span.recurrent) if span.recurrent else 0
            yield Located(row, span.start, end, list(map(address, span.pages)), windowed, recurrent)
            row += span.count
