"""The notation of tool calls. One declaration gives a reader, a writer and a grammar."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from prism.errors import RequestError
from prism.text.grammar import Rules
from prism.text.notation import KEY, Cursor, whole_value
from prism.text.schemas import NOTES, Schema, field_of, relocated
from prism.text.tools import NAME, Toolbox

_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Arguments(Protocol):
    """How the arguments of one call are written."""

    def read(self, cursor: Cursor, schema: Schema) -> Any: ...

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def grammar(self, rules: Rules, schema: Schema) -> str: ...


class Json:
    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return cursor.value()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _dump(arguments)

    def grammar(self, rules: Rules, schema: Schema) -> str:
        return rules.json(schema)


@dataclass(frozen=True)
class Pairs:
    """Each argument is `before`, its name, `between`, its value and `after`. Then comes `end`."""

    before: str
    between: str
    after: str = ""
    separator: str = ""
    end: str = ""
    quote: str | None = None
    """What surrounds a string that has no escapes. If it is empty, only a schema tells the type."""

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        arguments: dict[str, Any] = {}
        while not cursor.skip(self.end):
            cursor.expect(self.separator if arguments else "")
            cursor.expect(self.before)
            key = cursor.match(KEY)
            cursor.expect(self.between)
            if self.quote == "":
                arguments[key] = self._read_bare(cursor, field_of(schema, key))
            else:
                arguments[key] = cursor.value(loose=True)
        return arguments

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = (
            self.before + key + self.between + self._written(value) + self.after
            for key, value in arguments.items()
        )
        return self.separator.join(pairs) + self.end

    def grammar(self, rules: Rules, schema: Schema) -> str:
        required = schema.get("required", [])
        keys = [*(schema.get("properties", {}) | dict.fromkeys(required))]
        unknown = schema.keys() - _OBJECT_KEYS - NOTES
        if unknown := unknown | {key for key in keys if not KEY.fullmatch(key)}:
            raise RequestError(
                f"this model's notation for tool calls cannot enforce {min(unknown)!r} "
                "at the top of a tool's parameters"
            )
        # From the last argument back: the rest as a whole list, and as what follows another.
        alone = following = rules.text(self.end)
        for key in reversed(keys):
            name = self.before + key + self.between
            pair = rules.rule(f"{self._value(rules, schema, field_of(schema, key))} {following}")
            first, later = (f"{rules.text(x + name)} {pair}" for x in ("", self.separator))
            alone = rules.rule(first if key in required else f"{first} | {alone}")
            following = rules.rule(later if key in required else f"{later} | {following}")
        return alone

    def _read_bare(self, cursor: Cursor, field: object) -> Any:
        start, types = cursor.at, _types(field)
        if not _is_plain_string(field):
            with suppress(ValueError):
                value = cursor.value(loose=True)
                cursor.expect(self.after)
                if "string" not in types or _JSON_TYPES.get(type(value), "number") in types:
                    return value
        cursor.at = start
        return cursor.until(self.after.strip()).removeprefix("\n").removesuffix("\n")

    def _written(self, value: object) -> str:
        if isinstance(value, str) and self.quote is not None:
            return self.quote + value + self.quote
        return _dump(value)

    def _value(self, rules: Rules, schema: Schema, field: Any) -> str:
        match field:
            case {"anyOf": [some, {"type": "null"} as none], **notes} if notes.keys() <= NOTES:
                return rules.rule(" | ".join(self._value(rules, schema, x) for x in (some, none)))
        if self.quote is not None and _is_plain_string(field):
            if choices := field.get("enum"):
                texts = (rules.text(self._written(choice) + self.after) for choice in choices)
                return rules.rule(" | ".join(texts))
            end, rest = self.quote + self.after.strip(), self.after[len(self.after.rstrip()) :]
            return f"{rules.text(self.quote)} {rules.until(end)} {rules.text(rest)}"
        if '"$ref"' in _dump(field):
            # The whole schema comes along for the references to point into.
            defined = relocated(schema | {"allOf": [field]}, "#/$defs/root")
            field = {"allOf": defined.pop("allOf"), "$defs": {"root": defined}}
        return f"{rules.json(field)} {rules.text(self.after)}"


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
        return _dump({"name": call.name, self.key: call.arguments})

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


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_plain_string(field: object) -> bool:
    """Whether a schema asks for any string, or for one of a list."""
    if not isinstance(field, dict) or field.keys() - NOTES - {"type", "enum"}:
        return False
    choices = field.get("enum", [""])
    is_list = isinstance(choices, list) and choices and all(isinstance(x, str) for x in choices)
    return bool(is_list) and _types(field) == {"string"}


def _types(field: Any) -> set[str]:
    """The JSON types that a schema names, with every kind of number as "number"."""
    match field:
        case {"type": str(name)}:
            return {name.replace("integer", "number")}
        case {"type": list(names)}:
            return {kind for name in names for kind in _types({"type": name})}
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return {kind for option in options for kind in _types(option)}
        case {"enum": list(values)}:
            return {_JSON_TYPES.get(type(value), "number") for value in values}
    return set()
