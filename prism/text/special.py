"""Find the tokens that are matched by their spelling, and keep text from being taken for them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

# Breaks a spelling apart. Digits pass unchanged through JSON, `repr`, trimming and changes of
# case, and nobody can write these particular ones, so removing them restores the text exactly.
_BREAK = str(int.from_bytes(os.urandom(12)))

# A bracket left open at the end of one text, which the next might complete to a spelling.
_OPEN_BRACKET = re.compile(r"[<\[][^\s<>\[\]]*+\s*+\Z")


class SpecialTokens:
    """A set of spellings to look for in text. The `greedy` ones take the whitespace after them."""

    def __init__(self, tokens: Mapping[str, int], greedy: Collection[str] = ()) -> None:
        self._greedy = greedy
        self._tokens = {spelling: token for spelling, token in tokens.items() if spelling}
        self._lengths = sorted(set(map(len, self._tokens)), reverse=True)
        # One pattern of thousands of spellings is slow to compile, but they start in few ways.
        openings = {re.escape(spelling[:2]) for spelling in self._tokens}
        self._opening = re.compile("|".join(openings) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens spelled in `text`, leftmost and then longest, and the text between them."""
        end = 0
        for start, spelling in self._find(text):
            if start > end:
                yield text[end:start]
            if start >= end:
                yield self._tokens[spelling]
                end = start + len(spelling)
                while spelling in self._greedy and text[end : end + 1].isspace():
                    end += 1
        if end < len(text):
            yield text[end:]

    def escape(self, text: str) -> str:
        """Break every spelling after its first character, until `unescape` mends it."""
        cuts = {start + 1 for start, _ in self._find(text)}
        if bracket := _OPEN_BRACKET.search(text):
            cuts.add(bracket.start() + 1)
        edges = sorted(cuts)
        parts = zip([0, *edges], [*edges, len(text)], strict=True)
        return _BREAK.join(text[start:end] for start, end in parts)

    def _find(self, text: str) -> Iterator[tuple[int, str]]:
        """The longest spelling at each position that has one, overlaps included."""
        start = -1
        while opening := self._opening.search(text, start + 1):
            start = opening.start()
            for length in self._lengths:
                if (spelling := text[start : start + length]) in self._tokens:
                    yield start, spelling
                    break


def unescape(text: str) -> str:
    """Undo `SpecialTokens.escape`."""
    return text.replace(_BREAK, "")
