"""The text of each kernel variant, and the NumPy type of the struct that it takes."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.backends.interface import PAGE
from prism.graph.ops import Activation, Norm

FOLDER = Path(__file__).with_name("kernels")
TILE = 4
"""Rows of input that share one reading of the weights, in a step that has several."""

_SHARED = {"PAGE": PAGE, "TILE": TILE}
_SHARED |= {member.name: member.value for member in (*Activation, *Norm)}
_SCALARS = {"int": np.int32, "float": np.float32, "long long": np.int64}


class Kernel(NamedTuple):
    source: str
    name: str

    def operands(self, fields: Mapping[str, Any]) -> NDArray[np.void]:
        """Its first argument, which CuPy passes by value. Fields that are left out are 0."""
        record = np.zeros(1, _record_types(self.source)[self.name])
        _fill(record[0], fields)
        # CuPy has NumPy describe it at each launch, which is slow if there are fields.
        return record.view(f"V{record.itemsize}")


def kernel(name: str, layout: str = "", /, **constants: int) -> Kernel:
    """`name` is "file.function"."""
    file, function = name.split(".")
    return Kernel(_source(file, layout, **constants), function)


@cache
def _source(file: str, layout: str, **constants: int) -> str:
    """One text with its includes in place, so that CuPy's cache key covers all of it."""
    seen = set()

    def include(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = layout if name == "layout" else (FOLDER / name).read_text("utf-8")
        return re.sub(r'^#include "(.+)"$', lambda found: include(found[1]), text, flags=re.M)

    lines = [f"constexpr int {name} = {value};" for name, value in (_SHARED | constants).items()]
    text = "\n".join([*lines, include(f"{file}.cu")])
    # The compiler itself checks that it lays each struct out as NumPy does.
    for struct in _arguments(text).values():
        size = _struct_type(text, struct).itemsize
        text += f'static_assert(sizeof({struct}) == {size}, "Python disagrees");\n'
    return text


def _arguments(source: str) -> dict[str, str]:
    return dict(re.findall(r"^KERNEL\(.+?\) (\w+)\(const (\w+) op", source, re.M))


@cache
def _record_types(source: str) -> dict[str, np.dtype[np.void]]:
    return {name: _struct_type(source, struct) for name, struct in _arguments(source).items()}


def _struct_type(source: str, name: str) -> np.dtype[np.void]:
    (body,) = re.findall(rf"^struct {name} {{(.*?)^}};", source, re.M | re.S)
    members: list[tuple[Any, ...]] = []
    for line in re.sub("//.*", "", body).split(";")[:-1]:
        ((type, names),) = re.findall(r"^\s*(.+?) (\w+(?:\[\d+\]|(?:, \w+)*))$", line)
        dtype = np.uint64 if "*" in type else _SCALARS.get(type) or _struct_type(source, type)
        for member, count in re.findall(r"(\w+)(?:\[(\d+)\])?", names):
            members.append((member, dtype, int(count)) if count else (member, dtype))
    return np.dtype(members, align=True)


def _fill(record: Any, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, list):
            for index, item in enumerate(value):
                _fill(record[name][index], item)
        elif isinstance(value, Mapping):
            _fill(record[name], value)
        else:
            record[name] = value
