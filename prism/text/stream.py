"""Turn generated tokens into text that is safe to emit: whole characters, and no stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Sequence


class StreamDecoder:
    """Decodes one sequence a token at a time. Bytes that form no character become U+FFFD."""

    def __init__(self, piece: Callable[[int], bytes], drop_space: bool) -> None:
        self._piece = piece
        self._drop_space = drop_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The characters that `token` completes."""
        piece = self._piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def finish(self) -> str:
        """What is left of a character that was never completed."""
        return self._utf8.decode(b"", final=True)


class StopMatcher:
    """Cuts one stream of text at the stop string that starts first, however the text arrives."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = sorted(filter(None, stops))
        self._known, self._lengths = set(self._stops), set(map(len, self._stops))
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if self.stopped or not self._stops:
            return "" if self.stopped else text
        self._held += text
        return self._release(unfinished(self._held, self._stops, max(self._lengths)))

    def finish(self) -> str:
        """The held tail. It can set `stopped`, if a short stop was waiting on a longer one."""
        return self._release(len(self._held))

    def _release(self, end: int) -> str:
        text = self._held
        for start in range(end + 1):
            if any(text[start : start + length] in self._known for length in self._lengths):
                self.stopped, self._held = True, ""
                return text[:start]
        self._held = text[end:]
        return text[:end]


def unfinished(text: str, marks: Sequence[str], longest: int) -> int:
    """Where the longest tail starts that more text could turn into one of the sorted `marks`."""
    for start in range(max(0, len(text) - longest), len(text)):
        at = bisect_left(marks, tail := text[start:])
        if at < len(marks) and marks[at].startswith(tail):
            return start
    return len(text)
