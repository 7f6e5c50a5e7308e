"""How slow stages tell a caller where they are."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a stage's description, the work done, and the total or 0 while that is unknown."""


def silent(stage: str, done: int, total: int) -> None:
    """The default: report nothing."""
