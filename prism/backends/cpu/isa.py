"""The instruction sets that kernels can be compiled for, and the choice between them."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import cache

from prism.errors import RequestError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    """In LLVM's spelling. Code uses nothing else, whatever the CPU has."""
    lanes: int
    """32-bit values in a vector register."""
    registers: int
    short_dot: bool = False
    """Whether it multiplies 16-bit integers twice as fast as floats."""
    unsigned_bytes: bool = False
    """Whether its dot product takes a full unsigned byte on the weights' side."""


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_VNNI = {"short_dot": True, "unsigned_bytes": True}

AVX512_VNNI = InstructionSet("avx512vnni", _AVX512, lanes=16, registers=32, **_VNNI)
AVX_VNNI = InstructionSet("avxvnni", (*_AVX2, "avxvnni"), lanes=8, registers=16, **_VNNI)
AVX2 = InstructionSet("avx2", _AVX2, lanes=8, registers=16, short_dot=True)
NEON = InstructionSet("neon", ("neon", "dotprod"), lanes=4, registers=32)
PORTABLE = InstructionSet("portable", (), lanes=4, registers=16)
INSTRUCTION_SETS = (AVX512_VNNI, AVX_VNNI, AVX2, NEON, PORTABLE)


@cache
def available() -> tuple[InstructionSet, ...]:
    """Those that this CPU runs, best first."""
    import llvmlite.binding as llvm

    try:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        features = set()
    if _has_arm_dot_product():
        features.update(NEON.features)
    return tuple(isa for isa in INSTRUCTION_SETS if features.issuperset(isa.features))


def _has_arm_dot_product() -> bool:
    """LLVM reports it on neither Linux nor macOS."""
    system = platform.system(), platform.machine()
    if system == ("Linux", "aarch64"):
        at_hwcap, hwcap_asimddp = 16, 1 << 20
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(at_hwcap)) & hwcap_asimddp)
    return system == ("Darwin", "arm64")  # All of Apple's Arm processors have it.


def choose() -> InstructionSet:
    """The best, unless PRISM_ISA names another. Code that the CPU lacks would kill the process."""
    choices = {isa.name: isa for isa in available()}
    name = os.environ.get("PRISM_ISA") or next(iter(choices))
    if name not in choices:
        raise RequestError(f"PRISM_ISA is {name!r}, but this CPU runs only {', '.join(choices)}")
    return choices[name]
