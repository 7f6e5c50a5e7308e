"""Guesses at a sequence's next tokens. A wrong guess costs time, and changes no result."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Protocol

from prism.engine.constraints import Constraint

HISTORY_TOKENS = 1 << 14
"""How much of earlier requests is searched."""
_LONGEST_MATCH = 24
"""A longer one is no more telling."""
_GAP = "\U0010ffff"
"""Parts the requests of a history. Tokens are kept as characters, which Python searches quickly."""


class Source(Protocol):
    """Follows one sequence."""

    def accept(self, token: int) -> None:
        """Told of each token that is generated, drafted or not."""

    def propose(self, most: int) -> list[tuple[int, float]]:
        """Tokens, each with its chance of being right if those before it are."""


class History:
    """The latest tokens of finished requests."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, tokens: Sequence[int]) -> None:
        self.text = (self.text + _spell(tokens[-HISTORY_TOKENS:]) + _GAP)[-HISTORY_TOKENS:]


class Odds:
    """The share of guesses that were right, with more weight on the recent ones."""

    def __init__(self, chance: float) -> None:
        self.chance, self._weight = chance, 4

    def record(self, right: bool) -> None:
        self._weight = min(self._weight + 1, 32)
        self.chance += (right - self.chance) / self._weight


class Repeats:
    """Guesses that the longest match of the sequence's end goes on as it did last time.

    Every token tests the guess, at no cost, so the odds of each length of match stay current.
    """

    def __init__(self, tokens: Sequence[int], history: str = "") -> None:
        self._text = history + _spell(tokens)
        # Matches of similar lengths share their odds: 1, 2 to 3, 4 to 7, 8 to 15, and longer.
        self._odds = [Odds(chance) for chance in (0.15, 0.35, 0.65, 0.85, 0.95)]
        self._next, self._length = self._search()

    def accept(self, token: int) -> None:
        letter = _spell([token])
        right = self._length > 0 and self._text[self._next] == letter
        if self._length:
            self._odds_at(self._length).record(right)
        self._text += letter
        self._next, self._length = (self._next + 1, self._length + 1) if right else self._search()

    def propose(self, most: int) -> list[tuple[int, float]]:
        if not self._length:
            return []
        # A match that runs into the sequence's end is a loop.
        letters = islice(cycle(self._text[self._next : self._next + most]), most)
        return [
            (ord(letter), self._odds_at(length).chance)
            for length, letter in enumerate("".join(letters).partition(_GAP)[0], self._length)
        ]

    def _search(self) -> tuple[int, int]:
        """Where the latest of the longest matches ends, and its length."""
        text, end, length, before = self._text, 0, 0, len(self._text) - 1
        while length < _LONGEST_MATCH and (at := text.rfind(text[-length - 1 :], 0, before)) >= 0:
            length += 1
            end = before = at + length
        return end, length

    def _odds_at(self, length: int) -> Odds:
        return self._odds[min(length.bit_length(), len(self._odds)) - 1]


class Forced:
    """The tokens that a grammar leaves no choice about: its mask will allow no others."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def accept(self, token: int) -> None:
        """The job has told the constraint."""

    def propose(self, most: int) -> list[tuple[int, float]]:
        return [(token, 1.0) for token in self._constraint.forced()[:most]]


def _spell(tokens: Sequence[int]) -> str:
    """No vocabulary comes near a million tokens. In one that did, these would be wrong guesses."""
    return "".join([chr(token & 0xFFFFF) for token in tokens])
