"""Time and work per op, and the machine's limits to compare them with."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prism.backends.cpu.assembler import Lowered
from prism.backends.cpu.isa import InstructionSet
from prism.backends.cpu.machine import available_memory
from prism.backends.cpu.memory import allocate
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.operands import PROBE_CHAINS, Instruction, Probe
from prism.backends.cpu.pages import CpuPage
from prism.backends.cpu.pool import Pool, Records, Table
from prism.backends.interface import Span
from prism.graph import ops
from prism.graph.fusion import Fused, Product
from prism.graph.tensor import Rows


@dataclass
class OpProfile:
    seconds: float = 0
    nbytes: int = 0
    """Of weights or attention state. Other ops count their activations."""
    operations: int = 0
    """Multiplications and additions."""


@dataclass
class Profile:
    """Totals by op, over the steps that were recorded."""

    ops: dict[str, OpProfile] = field(default_factory=lambda: defaultdict(OpProfile))


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    operations_per_second: float
    """On bytes. Attention uses 16 bits, and can reach half of this."""


@dataclass(frozen=True)
class StepRecord:
    spans: Sequence[Span[CpuPage]]
    counts: Mapping[Rows, int]
    seconds: float
    clock: NDArray[np.int64]
    """The leading thread's, at the start of each instruction and at the end."""


def summarise(profile: Profile, table: Sequence[Lowered], steps: Sequence[StepRecord]) -> None:
    for step in steps:
        ticks = np.diff(step.clock)
        for lowered, seconds in zip(table, ticks * (step.seconds / ticks.sum()), strict=True):
            name, nbytes, operations = _work(lowered, step)
            total = profile.ops[name]
            total.seconds += float(seconds)
            total.nbytes += nbytes
            total.operations += operations


def _work(lowered: Lowered, step: StepRecord) -> tuple[str, int, int]:
    node = lowered.node
    rows = step.counts[node.results[0].rows]
    head = node.op.head if isinstance(node.op, Fused) else node.op
    if isinstance(head, Product):
        assert isinstance(node.op, Fused)
        weights, result = node.op.weights(node), node.results[0]
        name = " and ".join(f"{x.type} {'x'.join(map(str, x.shape))}" for x in weights)
        # Experts count as if no two tokens chose the same, until all are in use.
        uses, experts = rows * math.prod(result.shape[1:-1]), math.prod(weights[0].shape[:-2])
        nbytes = sum(x.nbytes for x in weights) * min(uses, experts) // experts
        return f"matmul {name}", nbytes, 2 * uses * result.width * weights[0].width * len(weights)
    if isinstance(head, ops.Attention) and lowered.kernel == "attention.attend":
        assert isinstance(node.op, Fused)
        named = dict(zip(node.op.inputs, node.sources, strict=True))
        width, positions, pairs = named["key"].width + named["value"].width, 0, 0
        for span in step.spans:
            end = span.start + span.count
            seen = np.arange(span.start, end) + 1 if head.causal else np.full(span.count, end)
            pairs += int(np.minimum(seen, head.window or end).sum())
            positions += min(end, head.window + span.count - 1) if head.window else end
        nbytes = head.bits // 8 * positions * named["key"].shape[1] * width
        return "attention", nbytes, 2 * pairs * named["x"].shape[1] * width
    name = type(head).__name__.lower() if head else "elementwise"
    name = "store keys and values" if isinstance(head, ops.Attention) else name
    touched = [x for x in (*node.sources, *node.results) if x.data is None]
    return name, sum(rows * x.strides[0] for x in touched), 0


def measure_limits(isa: InstructionSet, threads: int) -> Limits:
    """Takes about half a second, and up to a gigabyte so that no cache holds the test."""
    kernels, records, items = Kernels(isa), Records(), 64 * threads
    item_bytes = min(1 << 30, available_memory() // 4) // items & -4096
    memory = allocate(items * item_bytes, huge_pages=True)
    memory[::4096] = 1
    rounds = 50_000

    with closing(Pool(kernels, threads, scratch_bytes=4096, length=1)) as pool:

        def least_seconds(kernel: str, length: int) -> float:
            probe = records.add(Probe(memory.ctypes.data, length))
            table = Table(
                [Instruction(kernels.address(kernel), probe, records.add((1,)), 1, items)]
            )
            times = []
            for _ in range(10):
                start = time.perf_counter()
                pool.run(table)
                times.append(time.perf_counter() - start)
            return min(times)

        operations = items * rounds * PROBE_CHAINS * isa.lanes * 8
        return Limits(
            memory.size / least_seconds("limits.read_memory", item_bytes),
            operations / least_seconds("limits.multiply_bytes", rounds),
        )
