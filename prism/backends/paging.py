"""What a backend keeps in each kind of page, and the check that a step stays within its pages."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from prism.backends.interface import PAGE, Span, Store
from prism.graph import GraphError, Tensor, ops


class Located(NamedTuple):
    """A span, as kernels see it."""

    row: int
    start: int
    end: int
    pages: int
    window_pages: int
    """Where its two lists start in the step's table of addresses, in bytes."""
    recurrent: int


class Paging:
    def __init__(self, context: int, address: Callable[[Any], int], alignment: int) -> None:
        """`address` tells where a page lies in this backend's memory."""
        self.page_bytes = dict.fromkeys(Store, 0)
        self._context, self._address, self._alignment = context, address, alignment
        self._window, self._whole = 0, False
        self._layers: dict[int, object] = {}

    def reserve(self, store: Store, nbytes: int) -> int:
        """Makes room in every page of a kind, and gives the offset."""
        start = self.page_bytes[store]
        self.page_bytes[store] += nbytes + -nbytes % self._alignment
        return start

    def is_new(self, op: ops.Attention, key: Tensor, value: Tensor) -> bool:
        """Whether this is the first node of its layer, which stores the keys and values for all."""
        new, shape = op.layer not in self._layers, (op.window, op.bits, key.shape[1:], value.width)
        if self._layers.setdefault(op.layer, shape) != shape:
            raise GraphError(
                f"layer {op.layer}'s keys and values are shared by a layer of another shape"
            )
        return new

    def reserve_layer(self, op: ops.Attention, nbytes: int) -> int:
        self._window, self._whole = max(self._window, op.window), self._whole or not op.causal
        return self.reserve(Store.WINDOW if op.window else Store.FULL, nbytes)

    def locate(self, spans: Sequence[Span[Any]], tokens: int) -> tuple[list[Located], list[int]]:
        """With the table of all their pages' addresses. A page that is absent has address 0."""
        located, table, row, address = [], list[int](), 0, self._address
        for span in spans:
            self._check(span)
            lists = 8 * len(table), 8 * (len(table) + len(span.pages))
            table += map(address, span.pages)
            table += [address(page) if page else 0 for page in span.window_pages]
            recurrent = address(span.recurrent) if span.recurrent else 0
            located.append(Located(row, span.start, span.start + span.count, *lists, recurrent))
            row += span.count
        if row != tokens:
            raise ValueError(f"the spans hold {row} tokens, and the inputs {tokens}")
        return located, table

    def _check(self, span: Span[Any]) -> None:
        """Kernels check no bounds, so all that a span needs must exist."""
        end, sizes, windowed = span.start + span.count, self.page_bytes, span.window_pages
        pages, passed = -(-end // PAGE), max(span.start + 1 - self._window, 0) // PAGE
        if (
            not 0 <= span.start < end <= self._context
            or (sizes[Store.FULL] and len(span.pages) < pages)
            or (sizes[Store.WINDOW] and (len(windowed) < pages or None in windowed[passed:pages]))
            or (sizes[Store.RECURRENT] and not span.recurrent)
            or (self._whole and span.start)
        ):
            raise ValueError(f"positions {span.start} to {end} lie outside the sequence's memory")
