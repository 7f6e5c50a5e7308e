"""What a caller may ask of one generation, checked, with defaults from the file or built in."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from prism.errors import RequestError
from prism.text import Grammar, answer_grammar


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `chat`. None means that an option is not set."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    draft: int | None
    cache: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    schema: Mapping[str, Any] | str | type | None
    regex: str | None
    grammar: str | None


class ChatOptions(Options, total=False):
    """`chat` takes these as well."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning: bool | str | None
    variables: Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    """Options with every gap filled. The built-in defaults are llama.cpp's."""

    max_tokens: int = -1
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = -1
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    draft: int | None = None
    cache: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    """Of the schema, regex or grammar that was given."""


MAX_ALTERNATIVES = 20
_GRAMMARS = ("schema", "regex", "grammar")
_LARGE = 1e6
_LOWEST_BIAS = -1e30
"""Any lower could overflow a logit, and means the same as -inf."""
# The kind of each number, and the least and the most that it may be.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, -1, math.inf),
    "temperature": (float, -_LARGE, _LARGE),
    "top_k": (int, -1, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repeat_penalty": (float, 1 / _LARGE, _LARGE),
    "repeat_last_n": (int, 0, math.inf),
    "presence_penalty": (float, -_LARGE, _LARGE),
    "frequency_penalty": (float, -_LARGE, _LARGE),
    "seed": (int, -1, math.inf),
    "draft": (int, 0, math.inf),
    "logprobs": (int, 0, MAX_ALTERNATIVES),
    "prompt_logprobs": (int, 0, MAX_ALTERNATIVES),
}
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def split_chat_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that `generate` takes too, and those for the template."""
    _refuse_unknown(options, ChatOptions.__annotations__)
    shared = {name: x for name, x in options.items() if name in Options.__annotations__}
    return shared, {name: x for name, x in options.items() if name not in shared}


def settle(options: Mapping[str, Any], metadata: Mapping[str, Any], vocabulary: int) -> Settings:
    """The caller's value beats the file's, which beats the built-in one, field by field."""
    _refuse_unknown(options, Options.__annotations__)
    chosen = {
        name: _check(name, value, vocabulary)
        for name, value in options.items()
        if value is not None and name not in _GRAMMARS
    }
    chosen["grammar"] = answer_grammar(*map(options.get, _GRAMMARS))
    for name, suffix in _FILE_KEYS.items():
        if name not in chosen and (key := f"general.sampling.{suffix}") in metadata:
            chosen[name] = number(f"the file's {key}", metadata[key], *_NUMBERS[name])
    if chosen.get("seed", -1) == -1:
        chosen["seed"] = secrets.randbits(63)
    return Settings(**chosen)


def number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most):
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of at least {least:g}" if most == math.inf else f"from {least:.9g} to {most:.9g}"
        raise RequestError(f"{name} must be {noun} {bounds}, not {value!r:.80}")
    return kind(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise RequestError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _refuse_unknown(options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in options:
        if name not in known:
            raise RequestError(f"there is no option {name!r}; the options are {', '.join(known)}")


def _check(name: str, value: Any, vocabulary: int) -> Any:
    if name in _NUMBERS:
        return number(name, value, *_NUMBERS[name])
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        if not (isinstance(stops, Sequence) and all(isinstance(stop, str) for stop in stops)):
            raise RequestError(f"stop must be a string or a list of strings, not {value!r}")
        return tuple(stops)
    if name == "logit_bias":
        if not isinstance(value, Mapping):
            raise RequestError(f"logit_bias must map token ids to numbers, not be {value!r}")
        return {
            number("a token in logit_bias", token, int, 0, vocabulary - 1): _bias(bias)
            for token, bias in value.items()
        }
    return flag(name, value)


def _bias(value: Any) -> Any:
    if isinstance(value, Real) and value < _LOWEST_BIAS:
        return -math.inf
    return number("a value in logit_bias", value, float, -math.inf, _LARGE)
