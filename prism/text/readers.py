"""Read a reply while its tokens arrive, with the same result wherever they split its text.

A script is a generator that reads a reply from start to end, and yields to wait for more text.
"""

import hashlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from prism.text.calls import Call
from prism.text.fragments import Fragment, Reader, ToolCall
from prism.text.stream import StopMatcher, StreamDecoder, unfinished
from prism.text.tokenizer import Tokenizer
from prism.text.tools import Toolbox

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]


class Incoming:
    """Text that is still arriving. Only what could be the start of a mark is kept."""

    def __init__(self) -> None:
        self.text, self.ended = "", False

    def blank(self) -> Waiting[str]:
        """Take the whitespace that is next."""
        parts = []
        while True:
            rest = self.text.lstrip()
            parts.append(self.text.removesuffix(rest))
            self.text = rest
            if rest or self.ended:
                return "".join(parts)
            yield

    def starts(self, mark: str) -> Waiting[bool]:
        """Whether `mark` is next."""
        while len(self.text) < len(mark) and mark.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(mark)

    def skip(self, mark: str) -> Waiting[bool]:
        if found := (yield from self.starts(mark)):
            self.text = self.text.removeprefix(mark)
        return found

    def pour(self, sink: Callable[[str], None], mark: str = "") -> Waiting[bool]:
        """Pass text on until `mark`, which is dropped, or until the end. True if it was found."""
        while not (mark and mark in self.text):
            safe = len(self.text) if self.ended else unfinished(self.text, [mark], len(mark))
            sink(self.text[:safe])
            self.text = self.text[safe:]
            if self.ended:
                return False
            yield
        before, _, self.text = self.text.partition(mark)
        sink(before)
        return True

    def take(self, mark: str = "") -> Waiting[tuple[str, bool]]:
        """All that `pour` would pass on, and its result."""
        parts: list[str] = []
        found = yield from self.pour(parts.append, mark)
        return "".join(parts), found


class _Trimmer:
    """Holds whitespace back until other text follows it."""

    def __init__(self) -> None:
        self.held: list[str] = []

    def push(self, text: str) -> str:
        if not (body := text.rstrip()):
            self.held.append(text)
            return ""
        earlier, self.held = "".join(self.held), [text[len(body) :]]
        return earlier + body


class Outgoing:
    """Gathers the parts of a reply. Stop strings apply to its text only."""

    def __init__(
        self, stops: Sequence[str], tools: Toolbox | None = None, salt: bytes = b""
    ) -> None:
        self._stops, self._salt = StopMatcher(stops), salt
        self._may_call = bool(tools and tools.callable)
        self._one_call = bool(tools and not tools.parallel)
        self._text_trimmer, self._reasoning_trimmer = _Trimmer(), _Trimmer()
        self._text, self._reasoning, self._has_reasoned = "", "", False
        self._calls: list[ToolCall] = []
        self._call_count = 0

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or (self._one_call and self._call_count > 0)

    def reason(self, text: str) -> None:
        if text := text if self._has_reasoned else text.lstrip():
            self._has_reasoned = True
            self._reasoning += "" if self.stopped else self._reasoning_trimmer.push(text)

    def say(self, text: str) -> None:
        if self._may_call:  # The whitespace before a call belongs to it.
            text = self._text_trimmer.push(text)
        if not self.stopped:
            self._text += self._stops.push(text)

    def add(self, parts: Iterable[str | Call]) -> None:
        for part in parts:
            if isinstance(part, str):
                self.say(part)
            elif not self.stopped:
                # The same reply gets the same ids, of the nine characters that Mistral demands.
                digest = hashlib.sha256(self._salt + repr((self._call_count, part)).encode())
                self._calls.append(ToolCall(digest.hexdigest()[:9], *part))
                self._call_count += 1
                self._text_trimmer.held.clear()

    def close(self) -> None:
        tail = "" if self._call_count else "".join(self._text_trimmer.held)
        self._text += self._stops.push(tail) + self._stops.finish()

    def drain(self) -> Fragment:
        fragment = Fragment(self._text, self._reasoning, tuple(self._calls))
        self._text, self._reasoning, self._calls = "", "", []
        return fragment


class ScriptReader:
    """The `Reader` that runs a script."""

    def __init__(
        self,
        decoder: StreamDecoder,
        script: Callable[[Incoming, Outgoing], Waiting[object]],
        outgoing: Outgoing,
    ) -> None:
        self._decoder, self._incoming, self._outgoing = decoder, Incoming(), outgoing
        self._script = script(self._incoming, outgoing)

    @property
    def stopped(self) -> bool:
        return self._outgoing.stopped

    def push(self, token: int) -> Fragment:
        self._run(self._decoder.push(token))
        return self._outgoing.drain()

    def finish(self) -> Fragment:
        self._incoming.ended = True
        self._run(self._decoder.finish())
        self._outgoing.close()
        return self._outgoing.drain()

    def _run(self, text: str) -> None:
        self._incoming.text += text
        next(self._script, None)


def plain_reader(tokenizer: Tokenizer, stops: Sequence[str]) -> Reader:
    """Reads the continuation of a text, which has no parts."""
    return ScriptReader(tokenizer.decoder(), lambda text, out: text.pour(out.say), Outgoing(stops))
