"""The memory of finished sequences, kept so that a later prompt need not repeat the work."""

from collections.abc import Sequence
from typing import Generic

from prism.backends.interface import Needs, P, Program
from prism.engine.memory import Memory

SPARE_TOKENS = 4096
"""The latest sequence is always kept. Older ones stay while they total no more than this."""


class Prefixes(Generic[P]):
    def __init__(self, program: Program[P], needs: Needs) -> None:
        self._program, self._needs = program, needs
        self._kept: list[tuple[list[int], Memory[P]]] = []

    def keep(self, tokens: list[int], memory: Memory[P]) -> None:
        older, room = [], SPARE_TOKENS
        for known, its_memory in self._kept:
            if known != tokens[: len(known)] and (room := room - its_memory.size) >= 0:
                older.append((known, its_memory))
        self._kept = [(tokens, memory), *older]

    def find(self, tokens: list[int]) -> tuple[int, Memory[P]]:
        """How many of the tokens need not be read again, and a new memory that holds them."""
        longest, source = 0, None
        for known, memory in self._kept:
            length = _common_length(known, tokens)
            if length > longest and memory.resumes_at(length):
                longest, source = length, memory
        return longest, source.fork(longest) if source else Memory(self._program, self._needs)


def _common_length(these: Sequence[int], those: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(these, those, strict=False)) if a != b)
    return next(differences, min(len(these), len(those)))
