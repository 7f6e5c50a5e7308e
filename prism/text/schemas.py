"""Bring a JSON Schema into the form that a grammar is made from."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from prism.errors import RequestError

Schema = dict[str, Any]

NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
"""Keywords that constrain nothing."""

_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_OPENERS = {"additionalProperties", "patternProperties", "minProperties"}


def json_data(value: object, name: str) -> Any:
    """A copy of `value` that holds only what JSON can."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, default=_as_dict)
        return json.loads(text.encode().decode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must hold only JSON data: {error}") from None


def read_schema(schema: Any) -> Schema:
    """A copy of a mapping, of JSON text or of a Pydantic class's schema, with closed objects."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as error:  # Pydantic's own, which is not imported here.
            raise RequestError(f"{schema.__name__} has no JSON Schema: {error}") from None
    elif isinstance(schema, str):
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not valid JSON: {error}") from None
    if not (isinstance(schema, Mapping) or schema is True):
        raise RequestError(
            f"schema must be a JSON Schema object or a Pydantic class, not {schema!r:.40}"
        )
    copy: Schema = json_data({} if schema is True else schema, "the schema")
    _close(list(_subschemas(copy)))
    return copy


def relocated(schema: Schema, pointer: str) -> Schema:
    """A copy whose references still hold when it lies at `pointer` within another schema."""
    copy: Schema = json_data(schema, "a schema")
    for node in _subschemas(copy):
        node.pop("$id", None)
        if isinstance(target := node.get("$ref"), str) and target.partition("/")[0] == "#":
            node["$ref"] = pointer + target[1:]
    return copy


def field_of(schema: Schema, key: str) -> Any:
    """The schema of one property. A mere reference, as Pydantic makes to an enum, is followed."""
    field = schema.get("properties", {}).get(key, {})
    match field, schema:
        case {"$ref": str(target), **rest}, {"$defs": dict(named)} if rest.keys() <= NOTES:
            return named.get(target.removeprefix("#/$defs/"), field)
    return field


def _close(nodes: list[Schema]) -> None:
    """Keep a model from inventing keys beside those that an object lists, as llama.cpp does."""
    if any(map(_combines, nodes)):
        return
    for node in nodes:
        fields, required = node.get("properties"), node.get("required", [])
        is_listed = isinstance(fields, dict) and isinstance(required, list)
        if is_listed and all(str(key) in node["properties"] for key in required):
            node |= {} if node.keys() & _OPENERS else {"additionalProperties": False}


def _combines(node: Schema) -> bool:
    """Whether one object answers to several schemas, none of which need list all of its keys."""
    if "allOf" in node or ("oneOf" in node and "discriminator" not in node):
        return True
    has_keys = node.keys() & {"properties", "required", *_OPENERS}
    return bool(has_keys and node.keys() & {"$ref", "anyOf", "oneOf"})


def _subschemas(root: Schema) -> Iterator[Schema]:
    waiting: list[object] = [root]
    while waiting:
        match waiting.pop():
            case list(nodes):
                waiting += nodes
            case dict(node):
                yield node
                waiting += map(node.get, _CHILDREN)
                waiting += ([*x.values()] for x in map(node.get, _TABLES) if isinstance(x, dict))


def _as_dict(value: object) -> dict[object, object]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a {type(value).__name__}")
