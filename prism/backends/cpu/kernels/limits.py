"""Kernels that only read memory, or only multiply, to find what the machine can do."""

from prism.backends.cpu.kernels import Kernel, simd
from prism.backends.cpu.kernels.bridge import read
from prism.backends.cpu.kernels.staging import I32, Value, Variable, load, loop, prefetch, store
from prism.backends.cpu.kernels.tiles import PREFETCH_BYTES
from prism.backends.cpu.operands import PROBE_CHAINS, Probe
from prism.backends.cpu.panels import CodeForm


def read_memory() -> Kernel:
    def kernel(operands: Value, item: Value, scratch: Value) -> None:
        op = read(Probe, operands)
        total = Variable(load(I32, scratch, 16))
        for offset in loop(op.length, step=64):
            address = op.memory + item * op.length + offset
            prefetch(address + PREFETCH_BYTES)
            total.set(total.get() ^ load(I32, address, 16))
        store(scratch, total.get())

    return kernel


def multiply_bytes() -> Kernel:
    def kernel(operands: Value, item: Value, scratch: Value) -> None:
        """A round is one dot product in each of several independent registers."""
        op, lanes = read(Probe, operands), simd.isa().lanes
        totals = [Variable(load(I32, scratch + 64 * chain, lanes)) for chain in range(PROBE_CHAINS)]
        for index in loop(op.length):
            source = scratch + (index & 7) * 64
            inputs = (load(I32, source + 4 * chain) for chain in range(PROBE_CHAINS))
            steps = [(load(I32, source + 1024, lanes), inputs)]
            sums = simd.dot_bytes([total.get() for total in totals], steps, CodeForm(0, 15))
            for total, value in zip(totals, sums, strict=True):
                total.set(value)
        for chain, total in enumerate(totals):
            store(scratch + 64 * chain, total.get())

    return kernel
