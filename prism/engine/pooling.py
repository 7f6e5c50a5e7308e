"""From the final states of a text's tokens to its embedding."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from prism.errors import ModelError, RequestError
from prism.formats.fields import Floats

Pooling = Literal["none", "mean", "cls", "last"]

_POOLS: dict[str, Callable[[Floats], Floats]] = {
    "none": lambda states: states,
    "mean": lambda states: states.mean(axis=0, dtype=np.float64),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}
_POOLING_TYPES = dict(enumerate([*_POOLS, "rank"]))
"""As files number them."""


def choose_pooling(asked: str | None, pooling_type: int | None) -> str:
    """The caller's choice beats the file's."""
    choices = ", ".join(_POOLS)
    if asked is not None:
        if asked not in list(_POOLS):
            raise RequestError(f"pooling must be one of {choices}, not {asked!r}")
        return asked
    if pooling_type is None:
        raise RequestError(f"the file has no pooling type, so set pooling to one of {choices}")
    if (name := _POOLING_TYPES.get(pooling_type, pooling_type)) not in _POOLS:
        raise ModelError(f"the file's pooling type is {name!r}, but prism has only {choices}")
    return str(name)


def pool(states: Floats, pooling: str, normalize: bool) -> Floats:
    """A new array, so that the states can go."""
    pooled = _POOLS[pooling](states).astype(np.float32)
    lengths = np.sqrt(np.square(pooled, dtype=np.float64).sum(axis=-1, keepdims=True))
    if not np.isfinite(lengths).all():
        raise ModelError("the model gave an embedding that is not finite; its file may be damaged")
    if normalize:
        np.divide(pooled, lengths, out=pooled, where=lengths > 0)
    return pooled
