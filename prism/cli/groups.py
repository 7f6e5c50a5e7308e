"""Lets commands share options, which typer can only read from a function's own signature."""

import functools
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand `command` the instances.

    A field that several groups have is one option.
    """
    declared = signature(command).parameters
    groups: dict[str, Any] = {
        name: x.annotation for name, x in declared.items() if is_dataclass(x.annotation)
    }
    flat: dict[str, Parameter] = {}
    for name, parameter in declared.items():
        flat |= signature(groups[name]).parameters if name in groups else {name: parameter}

    @functools.wraps(command)
    def call(**values: Any) -> None:
        instances = {
            name: group(**{field.name: values[field.name] for field in fields(group)})
            for name, group in groups.items()
        }
        command(**{name: values[name] for name in declared if name not in groups}, **instances)

    keywords = [x.replace(kind=Parameter.KEYWORD_ONLY) for x in flat.values()]
    call.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    call.__annotations__ = {x.name: x.annotation for x in keywords}
    return call
