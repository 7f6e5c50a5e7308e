"""Read the values that a model writes, in one pass: JSON, or its Python and Gemma variants."""

import json
import math
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'

_DEEPEST = 64
_BLANK = re.compile(r"\s*")
_SCALAR = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|true|false|null")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
# A name without quotes.
KEY = re.compile(r"[^\s:=,(){}\[\]<>\"']+(?: [^\s:=,(){}\[\]<>\"']+)*+")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
# What a Python string may hold and a JSON string may not.
_NOT_JSON = re.compile(r"""(\\["\\/bfnrtu])|\\'|\\|\"""")


class Cursor:
    """A place in a text. Its methods move past what they read, or raise `ValueError`."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def skip(self, literal: str) -> bool:
        """Move past `literal` if it is next, whatever whitespace is around its words."""
        at = self.at
        for word in literal.split():
            at = self._after_blank(at)
            if not self.text.startswith(word, at):
                return False
            at += len(word)
        self.at = at
        return True

    def expect(self, literal: str) -> None:
        if not self.skip(literal):
            raise ValueError(f"expected {literal!r}")

    def match(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self.text, self._after_blank(self.at))):
            raise ValueError(f"expected {pattern.pattern}")
        self.at = found.end()
        return found[0]

    def until(self, end: str) -> str:
        start, stop = self.at, self.text.find(end, self.at)
        if stop < 0:
            self.at = len(self.text)
            raise ValueError(f"expected {end!r}")
        self.at = stop + len(end)
        return self.text[start:stop]

    def value(self, loose: bool = False, depth: int = 0) -> Any:
        """A JSON value. A `loose` one may have Python's literals, Gemma's quotes and bare keys."""
        if depth > _DEEPEST:
            raise ValueError("nested too deeply")
        if self.skip("{"):
            fields: dict[str, Any] = {}
            while not self.skip("}"):
                self.expect("," if fields else "")
                key = self._string(loose)
                if key is None and not loose:
                    raise ValueError("expected a key")
                key = self.match(KEY) if key is None else key
                self.expect(":")
                fields[key] = self.value(loose, depth + 1)
            return fields
        if self.skip("["):
            items: list[Any] = []
            while not self.skip("]"):
                self.expect("," if items else "")
                items.append(self.value(loose, depth + 1))
            return items
        if (text := self._string(loose)) is not None:
            return text
        for word, meaning in _PYTHON_WORDS.items():
            if loose and self.skip(word):
                return meaning
        scalar = json.loads(self.match(_SCALAR))
        if scalar in (math.inf, -math.inf):
            raise ValueError("the number is too large")
        return scalar

    def _string(self, loose: bool) -> str | None:
        if loose and self.skip(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if not self.text.startswith(('"', "'") if loose else '"', self._after_blank(self.at)):
            return None
        body = self.match(_STRING)[1:-1]
        if loose:
            body = _NOT_JSON.sub(lambda x: x[1] or ("'" if x[0] == "\\'" else "\\" + x[0]), body)
        text: str = json.loads(f'"{body}"', strict=False)
        text.encode()  # An escape may spell half a character.
        return text

    def _after_blank(self, at: int) -> int:
        blank = _BLANK.match(self.text, at)
        assert blank
        return blank.end()


def whole_value(text: str, loose: bool = False) -> Any:
    """The value that is all of `text`."""
    cursor = Cursor(text)
    value = cursor.value(loose)
    if text[cursor.at :].strip():
        raise ValueError("text follows the value")
    return value


def dump(value: object) -> str:
    """JSON as a model writes it."""
    return json.dumps(value, ensure_ascii=False)
