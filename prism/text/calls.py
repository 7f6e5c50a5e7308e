"""The notation of tool calls. One declaration gives a reader, a writer and a grammar."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from prism.text.arguments import Arguments
from prism.text.grammar import Rules
from prism.text.notation import Cursor, dump, whole_value
from prism.text.schemas import Schema, relocated
from prism.text.tools import NAME, Toolbox


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Named:
    """A call is `before`, the name, `between`, the arguments and `after`."""

    before: str
    between: str
    arguments: Arguments
    after: str = ""
    id_mark: str = ""
    """Follows the name, and is followed by an id that the model makes up."""

    def read(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> Call:
        cursor.expect(self.before)
        name = cursor.match(NAME)
        if self.id_mark and cursor.skip(self.id_mark):
            cursor.match(NAME)
        cursor.expect(self.between)
        arguments = self.arguments.read(cursor, schemas.get(name, {}))
        cursor.expect(self.after)
        return Call(name, arguments)

    def write(self, call: Call) -> str:
        arguments = self.arguments.write(call.arguments)
        return self.before + call.name + self.between + arguments + self.after

    def grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        head = rules.text(self.before + name + (self.id_mark or self.between))
        if self.id_mark:
            head += f" /[A-Za-z0-9]{{9}}/ {rules.text(self.between)}"
        return f"{head} {self.arguments.grammar(rules, schema)} {rules.text(self.after)}"


@dataclass(frozen=True)
class Envelope:
    """A call is a JSON object, with a name and the arguments under `key`."""

    key: str = "arguments"

    def read(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> Call:
        match cursor.value():
            case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                return Call(name, whole_value(given) if isinstance(given, str) else given)
            case {"name": str(name), **rest} if not rest:
                return Call(name, {})
        raise ValueError("not a call")

    def write(self, call: Call) -> str:
        return dump({"name": call.name, self.key: call.arguments})

    def grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        fields = {"name": {"const": name}, self.key: relocated(schema, f"#/properties/{self.key}")}
        closed = {"required": [*fields], "additionalProperties": False}
        return rules.json({"type": "object", "properties": fields, **closed})


@dataclass(frozen=True)
class CallFormat:
    """A group is `opening`, a call and `closing`. Reading ignores the whitespace in them."""

    opening: str
    call: Named | Envelope
    closing: str = ""
    listed: tuple[str, str, str] | None = None
    """If one group holds every call: what starts their list, parts its items, and ends it."""
    gap: str = ""
    """What lies between two groups."""
    single: bool = False
    """Whether the model makes only one call in a turn."""

    def read(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> list[Call]:
        """The calls of a group whose opening has been read. `ValueError` if any is malformed."""
        start, separator, end = self.listed or ("", "", "")
        cursor.expect(start)
        calls = [self.call.read(cursor, schemas)]
        while separator and cursor.skip(separator):
            calls.append(self.call.read(cursor, schemas))
        cursor.expect(end)
        cursor.expect(self.closing)
        if not all(name in schemas and isinstance(given, dict) for name, given in calls):
            raise ValueError("not a call of a known tool")
        return calls

    def scan(self, text: str, schemas: Mapping[str, Schema]) -> Iterator[str | Call]:
        """The calls in `text`, and the text around them."""
        cursor, opening, done = Cursor(text), self.opening.strip(), 0
        while (start := text.find(opening, cursor.at)) >= 0:
            cursor.at = start + len(opening)
            with suppress(ValueError):
                calls = self.read(cursor, schemas)
                yield text[done:start]
                yield from calls
                done = cursor.at
        yield text[done:]

    def write(self, calls: list[Call]) -> str:
        texts = [self.call.write(call) for call in calls]
        if self.listed:
            start, separator, end = self.listed
            texts = [start + separator.join(texts) + end]
        return self.gap.join(self.opening + text + self.closing for text in texts)

    def grammar(self, rules: Rules, tools: Toolbox) -> str:
        options = (self.call.grammar(rules, *tool) for tool in tools.callable.items())
        calls = rules.rule(" | ".join(options))
        start, separator, end = self.listed or ("", "", "")
        may_repeat = tools.parallel and not self.single
        if may_repeat and self.listed:
            calls = f"{calls} ({rules.text(separator)} {calls})*"
        group = f"{rules.text(self.opening + start)} {calls} {rules.text(end + self.closing)}"
        if may_repeat and not self.listed:
            return f"{group} ({rules.text(self.gap)} {group})*"
        return group
