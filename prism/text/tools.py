"""The tools that a request offers, and how free the model is to call them."""

import re
from dataclasses import dataclass
from typing import Any

from prism.errors import RequestError
from prism.text.messages import objects
from prism.text.schemas import Schema, json_data, read_schema

NAME = re.compile(r"[\w./:-]+")


@dataclass(frozen=True)
class Toolbox:
    declared: list[dict[str, Any]]
    """OpenAI's tool objects, for the template."""
    callable: dict[str, Schema]
    """The parameters of those that may be called now, by name."""
    required: bool
    parallel: bool


def toolbox(tools: object, choice: Any, parallel: object) -> Toolbox:
    """Check the options `tools`, `tool_choice` and `parallel_tool_calls`."""
    declared = json_data(objects([] if tools is None else tools, "tools"), "tools")
    schemas: dict[str, Schema] = {}
    for index, tool in enumerate(declared):
        try:
            name, schema = _function(tool)
        except RequestError as error:
            raise RequestError(f"tools[{index}]: {error}") from None
        if schemas.setdefault(name, schema) is not schema:
            raise RequestError(f"two tools are named {name!r}")
    if not isinstance(parallel, bool | None):
        raise RequestError(f"parallel_tool_calls must be True or False, not {parallel!r:.40}")

    match choice:
        case None | "auto" | "none":
            return Toolbox(
                declared, {} if choice == "none" else schemas, False, parallel is not False
            )
        case "required" if schemas:
            return Toolbox(declared, schemas, True, parallel is not False)
        case str(name) | {"function": {"name": str(name)}}:
            return Toolbox(declared, _only([name], schemas), True, parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            names = [_function(tool)[0] for tool in json_data(objects(allowed, "tools"), "tools")]
            only = _only(names, schemas)
            return Toolbox(declared, only, mode == "required", parallel is not False)
    raise RequestError(
        f"tool_choice must be 'auto', 'none', 'required' or a tool's name, not {choice!r:.80}"
    )


def _only(names: list[str], schemas: dict[str, Schema]) -> dict[str, Schema]:
    for name in names:
        if name not in schemas:
            known = f"the tools are {', '.join(schemas)}" if schemas else "there are no tools"
            raise RequestError(f"tool_choice is {name!r:.80}, but {known}")
    return {name: schemas[name] for name in names}


def _function(tool: dict[str, Any]) -> tuple[str, Schema]:
    """The tool's name and parameters. It gains the fields that templates take for granted."""
    function = tool.get("function")
    if tool.setdefault("type", "function") != "function" or not isinstance(function, dict):
        raise RequestError('a tool is {"type": "function", "function": {"name": ...}}')
    name = function.get("name")
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise RequestError(f"a name holds letters, digits and any of _-./:, unlike {name!r:.80}")
    for key, empty in (("description", ""), ("parameters", {"type": "object", "properties": {}})):
        if function.get(key) in (None, {}):
            function[key] = empty
        elif not isinstance(function[key], type(empty)):
            raise RequestError(f"{key} must be {'an object' if empty else 'text'}")
    schema = function["parameters"]
    fields, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type", "object") != "object" or not isinstance(fields, dict):
        raise RequestError("parameters must be the JSON Schema of an object")
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise RequestError("the parameters' 'required' must be a list of names")
    return name, read_schema({"type": "object", **schema})
