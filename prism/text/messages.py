"""Check a conversation, and bring it into the shape that chat templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prism.errors import RequestError

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def normalize(messages: object, template: str) -> list[dict[str, Any]]:
    """Copies of `messages` with text as their content, objects as arguments, and no nulls."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message")
    normalized = []
    for index, message in enumerate(messages):
        try:
            normalized.append(_message(message, template))
        except RequestError as error:
            raise RequestError(f"messages[{index}]: {error}") from None
    return normalized


def objects(values: object, name: str) -> Sequence[Mapping[str, Any]]:
    """`values`, if it is a list of objects."""
    if not isinstance(values, list | tuple) or not all(isinstance(v, Mapping) for v in values):
        raise RequestError(f"{name} must be a list of objects")
    return values


def map_text(function: Callable[[str], str], value: object) -> Any:
    """A copy of JSON-like data with `function` applied to every string, keys included."""
    match value:
        case str():
            return function(value)
        case None | int() | float():
            return value
        case list() | tuple():
            return [map_text(function, item) for item in value]
        case Mapping():
            return {map_text(function, k): map_text(function, v) for k, v in value.items()}
    raise RequestError(f"a chat template takes only JSON data, not {type(value).__name__}")


def _message(message: object, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"expected an object with a role and content, not {message!r:.40}")
    # Templates ask whether a field is present, so one that says nothing must be absent.
    fields = {key: value for key, value in message.items() if value is not None}
    fields["role"] = _role(fields.get("role"), template)
    if calls := objects(fields.pop("tool_calls", []), "tool_calls"):
        fields["tool_calls"] = [_tool_call(call) for call in calls]
        fields.setdefault("content", "")
    fields["content"] = _content(fields.get("content", fields.pop("refusal", None)))
    return fields


def _role(role: object, template: str) -> str:
    """Templates build control tokens from roles, so only the roles they know may pass."""
    if isinstance(role, str):
        is_quoted = f"'{role}'" in template or f'"{role}"' in template
        if role in _ROLES or (role.isidentifier() and is_quoted):
            return role
        if role == "developer":
            return "system"
    raise RequestError(f"the role must be one of {', '.join(_ROLES)}, not {role!r:.40}")


def _content(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"content must be text or a list of text parts, not {content!r:.40}")
    for part in objects(content, "content"):
        if (kind := part.get("type")) not in ("text", "refusal"):
            raise RequestError(f"only text is supported, not a part of type {kind!r}")
        if not isinstance(part.get(kind), str):
            raise RequestError(f"a {kind} part needs a string as its {kind!r}")
    return "".join(part[part["type"]] for part in content)


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("a tool call needs a 'function' object with a 'name'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise RequestError(f"a tool call's arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise RequestError("a tool call's arguments must be a JSON object")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
