"""A user's choice of devices, and of how much of them to use."""

from dataclasses import dataclass
from typing import Literal

GpuLayers = int | Literal["all", "auto"]


@dataclass(frozen=True)
class Hardware:
    """What a program may use."""

    threads: int
    memory_limit: int | None
    """Host bytes for weights, workspace and pages. By default, what is free."""
    repack: bool | None
    gpu_layers: GpuLayers
    cpu_moe: bool
    positions: int | None = None
    """The context, if one was asked for. With "auto", the GPU keeps room for all of it."""
