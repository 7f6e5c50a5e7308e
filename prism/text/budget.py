"""The time and memory that one run of an untrusted template may take."""

import math
import sys
import time
from collections.abc import Collection, ItemsView, KeysView, ValuesView

from prism.errors import ModelError

# Sizes count characters, roughly as a value would print. Each limit is a fixed allowance plus a
# share that grows with the input, so that no conversation is too long.
SECONDS = 5.0
_SECONDS_PER_CHARACTER = 2e-5
_LARGEST_VALUE = 1 << 20
_GROWTH = 16
_LARGEST_VALUES_HELD = 16
_ITEM = 8
_NEGLIGIBLE = 256

_CONTAINERS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)


class Budget:
    """Measures the values that a template makes, and refuses once they are too much."""

    def __init__(self, inputs: object) -> None:
        self._held: dict[int, tuple[object, int]] = {}
        self._held_size = self._printed = 0
        self._limit, self._deadline = sys.maxsize, math.inf
        size = self.measure(inputs)
        self._limit = _LARGEST_VALUE + _GROWTH * size
        self._deadline = time.monotonic() + SECONDS + _SECONDS_PER_CHARACTER * size

    def require(self, size: int) -> None:
        """Refuse if a value of `size` is too large, or if time is up."""
        if size > self._limit:
            raise ModelError("the chat template takes too much memory")
        if time.monotonic() > self._deadline:
            raise ModelError("the chat template takes too long")

    def print(self, value: object) -> None:
        """Count a value towards the output, that of macros and blocks included."""
        self._printed += _ITEM + self.measure(value)
        self.require(self._printed)

    def measure(self, value: object) -> int:
        """The size of a value with all that it contains. It counts as held from now on."""
        if isinstance(value, str | bytes):
            return len(value) if len(value) < _NEGLIGIBLE else self._hold(value, len(value))
        if isinstance(value, int):
            return value.bit_length() ** 2 // 64  # Arithmetic and printing take quadratic time.
        if known := self._held.get(id(value)):
            return known[1]
        if isinstance(value, dict):
            return self._hold(value, self._total(value) + self._total(value.values()))
        if isinstance(value, _CONTAINERS):
            return self._hold(value, self._total(value))
        return _ITEM

    def _total(self, items: Collection[object]) -> int:
        self.require(_ITEM * len(items))
        return _ITEM * (1 + len(items)) + sum(map(self.measure, items))

    def _hold(self, value: object, size: int) -> int:
        self.require(size)
        if id(value) not in self._held:
            self._held[id(value)] = (value, size)
            self._held_size += size
            if self._held_size > 2 * _LARGEST_VALUES_HELD * self._limit:
                self._forget_dropped()
                self.require(self._held_size // _LARGEST_VALUES_HELD)
        return size

    def _forget_dropped(self) -> None:
        """A template that grows one string turn by turn makes many values, but holds few."""
        for key in reversed(list(self._held)):  # Containers first, which frees their items.
            if sys.getrefcount(self._held[key][0]) <= 2:  # This table and the call.
                self._held_size -= self._held.pop(key)[1]
