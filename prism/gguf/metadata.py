"""A file's key-value pairs, and getters that check their types."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError

Value = TypeVar("Value")
Default = TypeVar("Default")


class Required(Enum):
    """The default that stands for "no default", since None is a useful one."""

    REQUIRED = "required"


REQUIRED = Required.REQUIRED


class Getter(Generic[Value]):
    """Looks up values of one type. `cast` gives None for a value of any other."""

    def __init__(self, values: Mapping[str, Any], kind: str, cast: Callable[[Any], Value | None]):
        self._values, self._kind, self._cast = values, kind, cast

    @overload
    def __call__(self, key: str, default: Required = REQUIRED) -> Value: ...
    @overload
    def __call__(self, key: str, default: Default) -> Value | Default: ...
    def __call__(self, key: str, default: object = REQUIRED) -> object:
        if key not in self._values:
            if default is REQUIRED:
                raise ModelError(f"The model lacks the setting {key!r}.")
            return default
        value = self._cast(self._values[key])
        if value is None:
            found = reprlib.repr(self._values[key])
            raise ModelError(f"The model's setting {key!r} must be {self._kind}, not {found}.")
        return value


class Metadata(Mapping[str, Any]):
    """Read-only settings. Each getter takes a key and, unless the key is required, a default."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self.integer = Getter(self._values, "an integer", _as_integer)
        self.real = Getter(self._values, "a number", _as_real)
        self.flag = Getter(self._values, "true or false", _as_flag)
        self.text = Getter(self._values, "a string", _as_text)
        self.texts = Getter(self._values, "a list of strings", _as_texts)
        self.array = Getter(self._values, "a list of numbers", _as_array)
        self.integers = Getter(self._values, "a list of integers", _as_integers)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _as_integer(value: Any) -> int | None:
    return int(value) if type(value) is int or isinstance(value, np.integer) else None


def _as_real(value: Any) -> float | None:
    is_real = isinstance(value, float | np.floating) or _as_integer(value) is not None
    return float(value) if is_real else None


def _as_flag(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _as_texts(value: Any) -> list[str] | None:
    is_texts = isinstance(value, list | tuple) and set(map(type, value)) <= {str}
    return list(value) if is_texts else None


def _as_array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, list | tuple) and set(map(type, value)) <= {bool, int, float}:
        return np.array(value)
    return value if isinstance(value, np.ndarray) else None


def _as_integers(value: Any) -> NDArray[Any] | None:
    array = _as_array(value)
    return None if array is None or (array.size and array.dtype.kind == "f") else array
