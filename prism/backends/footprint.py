"""The memory that a program takes on the host, known before it is taken."""

from collections.abc import Mapping
from dataclasses import dataclass

from prism.backends.interface import Room, Store


@dataclass(frozen=True)
class Footprint:
    """Pages of the mapped file are the system's cache, and do not count."""

    weights: int
    workspace: int
    """The plan's buffers, each thread's scratch, and spare pages."""
    page_bytes: Mapping[Store, int]

    def room(self, nbytes: int) -> Room:
        """What is left for pages, of so many bytes."""
        taken = self.weights + self.workspace
        return Room("memory", nbytes - taken, self.page_bytes, taken)
