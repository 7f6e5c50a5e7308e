"""The notations of a tool call's arguments, each with a reader, a writer and a grammar."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from prism.errors import RequestError
from prism.text.grammar import Rules
from prism.text.notation import KEY, Cursor, dump
from prism.text.schemas import NOTES, Schema, field_of, relocated

_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


class Arguments(Protocol):
    """How the arguments of one call are written."""

    def read(self, cursor: Cursor, schema: Schema) -> Any: ...

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def grammar(self, rules: Rules, schema: Schema) -> str: ...


class Json:
    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return cursor.value()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return dump(arguments)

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
    sorts: bool = False
    """Whether the model writes names in alphabetical order, and not in the schema's."""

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
        for key in reversed(sorted(keys, key=str.lower) if self.sorts else keys):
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
        return dump(value)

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
        if '"$ref"' in dump(field):
            # The whole schema comes along for the references to point into.
            defined = relocated(schema | {"allOf": [field]}, "#/$defs/root")
            field = {"allOf": defined.pop("allOf"), "$defs": {"root": defined}}
        return f"{rules.json(field)} {rules.text(self.after)}"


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
