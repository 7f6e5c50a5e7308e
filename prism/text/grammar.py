"""What a reply must look like: a JSON Schema, a regex or a grammar, all as llguidance's Lark."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from prism.errors import RequestError
from prism.text.notation import dump
from prism.text.schemas import read_schema
from prism.text.tokenizer import Tokenizer

# Bounded, so that a model cannot get lost in it. Forbidding newlines would be faster, but a model
# that wants one after "[" then tends to write "]".
_JSON_STYLE = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_LONGEST = 1 << 20

LARK = "the Lark grammar"
"""The subject of the only grammar whose lines the caller wrote."""


@dataclass(frozen=True)
class Grammar:
    subject: str
    """What the caller gave, for a refusal to name."""
    lark: str
    answer: "Grammar | None" = None
    """What `@answer` stands for."""

    def serialized(self) -> str:
        grammars = [{"lark_grammar": self.lark}]
        if self.answer:
            grammars.append({"name": "answer", "lark_grammar": self.answer.lark})
        return json.dumps({"grammars": grammars})

    def may_start_with(self, *texts: str) -> bool:
        """Whether a match can start with one of `texts`. True if only a model could tell."""
        from llguidance import LLMatcher

        matcher = LLMatcher(_byte_tokenizer(), self.serialized(), log_level=0)
        starts = [list(text.encode()) for text in texts]
        return matcher.is_error() or any(matcher.validate_tokens(s) == len(s) for s in starts)


def answer_grammar(schema: object, regex: object, grammar: object) -> Grammar | None:
    """The grammar of whichever is given. `Grammars.start` finds the faults that remain."""
    options = {"schema": schema, "regex": regex, "grammar": grammar}
    given = [name for name, value in options.items() if value is not None]
    if not given:
        return None
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}")
    name = given[0]
    text = _json(read_schema(schema)) if name == "schema" else options[name]
    if not isinstance(text, str):
        raise RequestError(f"{name} must be text, not {type(text).__name__}")
    if len(text) > _LONGEST:
        raise RequestError(f"the {name} is longer than {_LONGEST} characters")
    if re.search("[\ud800-\udfff]", text):
        raise RequestError(f"the {name} is not valid Unicode")
    if name == "schema":
        return Grammar("the schema", f"start: {text}")
    if name == "regex":
        from llguidance import regex_to_lark

        return Grammar("the regex", f"start: /{regex_to_lark(text)}/" if text else 'start: ""')
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", text):
        from prism.text.gbnf import to_lark

        return Grammar("the GBNF grammar", to_lark(text))
    return Grammar(LARK, text)


class Rules:
    """Builds a Lark grammar. Each method gives an expression to use in a later rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def text(self, text: str) -> str:
        """Exactly `text`, in which a control token's spelling stands for that token."""
        parts = self._tokenizer.split_controls(text)
        return " ".join(f"<[{x}]>" if isinstance(x, int) else dump(x) for x in parts) or '""'

    def until(self, end: str) -> str:
        """Any text, and then the first `end`."""
        first = next(self._tokenizer.split_controls(end))
        if isinstance(first, int):
            return self.rule(f"/(?s:.*)/ {self.text(end)}")
        body = self.rule(f"/(?s:.*)/ {dump(first)}", "[lazy]")
        return f"{body} {self.text(end.removeprefix(first))}"

    def json(self, schema: object) -> str:
        return self.rule(_json(schema))

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def _json(schema: object) -> str:
    fields = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return "%json " + json.dumps(fields | {"x-guidance": _JSON_STYLE})


@functools.cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
