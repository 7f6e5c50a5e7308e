"""Attention state of finished sequences, kept so that a later prompt need not repeat the work."""

from collections.abc import Sequence
from typing import Generic

from prism.backends.interface import PAGE, P

SPARE_TOKENS = 4096
"""The latest sequence is always kept. Older ones stay while they total no more than this."""


class Prefixes(Generic[P]):
    def __init__(self) -> None:
        self._kept: list[tuple[list[int], list[P]]] = []

    def keep(self, tokens: list[int], pages: list[P]) -> None:
        older, room = [], SPARE_TOKENS
        for known, its_pages in self._kept:
            if known != tokens[: len(known)] and (room := room - PAGE * len(its_pages)) >= 0:
                older.append((known, its_pages))
        self._kept = [(tokens, pages), *older]

    def find(self, tokens: list[int]) -> tuple[int, list[P]]:
        """How many of the tokens are known, and pages that hold them and are free to extend."""
        matches = ((_common_length(known, tokens), pages) for known, pages in self._kept)
        length, pages = max(matches, key=lambda match: match[0], default=(0, []))
        whole, rest = divmod(length, PAGE)
        return length, pages[:whole] + ([pages[whole].copy()] if rest else [])


def _common_length(these: Sequence[int], those: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(these, those, strict=False)) if a != b)
    return next(differences, min(len(these), len(those)))
