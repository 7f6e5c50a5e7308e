"""The only code that names an instruction. All else uses LLVM's generic vectors.

Vectors here may have any power of two of lanes that is at least a register's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from prism.backends.cpu.isa import AVX2, AVX512_VNNI, AVX_VNNI, NEON, PORTABLE, InstructionSet
from prism.backends.cpu.kernels.bridge import staged
from prism.backends.cpu.kernels.staging import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Operand,
    Value,
    bits_in,
    builder,
    constant_bytes,
    intrinsic,
    join,
    lanewise,
    load,
    select,
    splat,
    store,
    vector,
)
from prism.backends.cpu.panels import CodeForm

_isa: ContextVar[InstructionSet] = ContextVar("isa")
isa = _isa.get


@contextmanager
def targeting(chosen: InstructionSet) -> Iterator[None]:
    token = _isa.set(chosen)
    try:
        yield
    finally:
        _isa.reset(token)


def has_dot_product() -> bool:
    """Without one, sums pass through 16 bits and need more registers."""
    return isa() in (AVX512_VNNI, AVX_VNNI, NEON)


def _is_x86() -> bool:
    return str(llvm.get_process_triple()).startswith("x86_64")


def _registers(x: Value) -> list[Value]:
    lanes = 32 * isa().lanes // bits_in(x.kind)
    return [x[start : start + lanes] for start in range(0, x.lanes, lanes)]


def _native(name: str, kind: object, *operands: Value) -> Value:
    """Applies an instruction to each register of some vectors."""
    result = vector(kind, 32 * isa().lanes // bits_in(kind))
    pieces = zip(*map(_registers, operands), strict=True)
    return join([intrinsic(f"llvm.{name}", result, *piece) for piece in pieces])


def _pin(x: Value) -> Value:
    """Has a register computed right here. LLVM would put off sums, and spill their terms."""
    if not _is_x86():
        return x
    kind = ir.FunctionType(x.ir.type, [x.ir.type])
    return Value(
        builder().asm(
            kind, "", "=v,0" if isa() is AVX512_VNNI else "=x,0", [x.ir], side_effect=True
        )
    )


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the hardware can."""
    return a * b + c if isa() is PORTABLE else lanewise("fma", a, b, c)


def half_to_float(bits: Value) -> Value:
    """From the low 16 bits of each lane."""
    if isa() is not PORTABLE:
        return bits.to(I16).bits_as(F16).to(F32)
    # With no instruction for it, LLVM would call a routine that nothing provides.
    bits = bits.to(I32, signed=False)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.bits_as(F32) * 2.0**112).bits_as(I32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | (bits >> 15) << 31).bits_as(F32)


def dot_bytes(
    totals: Sequence[Value], steps: Iterable[tuple[Value, Iterable[Value]]], form: CodeForm
) -> list[Value]:
    """Exact dot products of four bytes in each 32-bit lane, summed over the steps.

    A step is a vector of codes, and for each total four signed bytes within ±127.
    """
    sums = [[_ByteDot(part, form) for part in _registers(total)] for total in totals]
    for codes, inputs in steps:
        weights = _registers(codes.bits_as(I8))
        for parts, quad in zip(sums, inputs, strict=True):
            x = splat(quad, isa().lanes).bits_as(I8)
            for part, register in zip(parts, weights, strict=True):
                part.add(register, x)
    return [join([part.total() for part in parts]) for parts in sums]


class _ByteDot:
    def __init__(self, total: Value, form: CodeForm) -> None:
        self._total, self._form = total, form
        self._shorts: list[Value] = []

    def add(self, weights: Value, x: Value) -> None:
        if isa() is AVX512_VNNI or isa() is AVX_VNNI:
            name = f"x86.avx512.vpdpbusd.{32 * isa().lanes}"
            self._total = _native(name, I32, self._total, weights, x)
        elif isa() is NEON:
            self._total = _native("aarch64.neon.sdot.v4i32.v16i8", I32, self._total, weights, x)
        else:
            # A sum of two products fits 16 bits, and so do several such sums of small codes.
            pairs = _multiply_byte_pairs(weights, x, self._form)
            self._shorts.append(_pin(pairs + self._shorts[-1] if self._shorts else pairs))
            if len(self._shorts) == 32767 // (2 * 127 * self._form.largest):
                self.total()

    def total(self) -> Value:
        if self._shorts:
            ones = splat(0x10001, kind=I32)
            self._total = _pin(dot_shorts(self._total, self._shorts[-1].bits_as(I32), ones))
            self._shorts.clear()
        return self._total


def _multiply_byte_pairs(weights: Value, x: Value, form: CodeForm) -> Value:
    if isa() is AVX2:
        if form.signed:
            # The instruction wants one side unsigned, so the weight's sign moves to the input.
            x = _native("x86.avx2.psign.b", I8, x, weights)
            weights = select(weights < 0, 0 - weights, weights)
        return _native("x86.avx2.pmadd.ub.sw", I16, weights, x)
    a, b = weights.bits_as(I16), x.bits_as(I16)
    low = (a << 8).signed_shift(8) * (b << 8).signed_shift(8)
    return low + a.signed_shift(8) * b.signed_shift(8)


def dot_shorts(total: Value, a: Value, b: Value) -> Value:
    """Adds the dot product of the two signed 16-bit halves of each lane."""
    x, y = a.bits_as(I16), splat(b, a.lanes).bits_as(I16)
    if isa() is AVX512_VNNI or isa() is AVX_VNNI:
        return _native(f"x86.avx512.vpdpwssd.{32 * isa().lanes}", I32, total, x, y)
    if isa() is AVX2:
        sums = total + _native("x86.avx2.pmadd.wd", I32, x, y)
        return join([_pin(register) for register in _registers(sums)])
    products = x.to(I32) * y.to(I32)
    return total + (products[0::2] + products[1::2])


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Replaces each byte, which is below 16, with its entry in a table of 16."""
    octets = indices.bits_as(I8)
    entries = Value(vector(I8, octets.lanes)(list(table) * (octets.lanes // 16)))
    if isa() is NEON:
        return _native("aarch64.neon.tbl1.v16i8", I8, entries, octets).bits_as(I32)
    if isa() is not PORTABLE:
        name = "x86.avx512.pshuf.b.512" if isa() is AVX512_VNNI else "x86.avx2.pshuf.b"
        return _native(name, I8, entries, octets).bits_as(I32)
    return _choose(lambda entry: splat(table[entry], octets.lanes, I8), range(16), octets).bits_as(
        I32
    )


def can_permute(entries: int, lanes: int) -> bool:
    """Whether `permute_shorts` is there, and faster than loading the entries one by one."""
    return isa() is AVX512_VNNI and lanes == 32 and entries <= 512


def permute_shorts(table: NDArray[np.intp], indices: Value) -> Value:
    """Looks up 16-bit entries, 64 to an instruction."""
    address, shorts = constant_bytes(table.astype("<u2").tobytes()), indices.to(I16)

    def among(first: int) -> Value:
        low, high = (load(I16, address + 2 * start, 32) for start in (first, first + 32))
        return _pin(_native("x86.avx512.vpermi2var.hi.512", I16, low, shorts, high))

    return _choose(among, range(0, len(table), 64), shorts).to(I32, signed=False)


def _choose(option: Callable[[int], Value], firsts: range, indices: Value) -> Value:
    """Each lane takes the option whose run of indices holds its own."""
    if len(firsts) == 1:
        return option(firsts[0])
    half = len(firsts) // 2
    low, high = (_choose(option, part, indices) for part in (firsts[:half], firsts[half:]))
    return select((indices & half * firsts.step).equals(0), low, high)


def odd_parity(x: Value) -> Value:
    """1 in each lane that has an odd number of bits set. Only the low byte may have any."""
    return look_up_bytes([nibble.bit_count() % 2 for nibble in range(16)], (x ^ x >> 4) & 15)


@staged
def note_time(address: Value) -> None:
    """In ticks of some steady length."""
    store(address, intrinsic("llvm.readcyclecounter", I64))


@staged
def pause() -> None:
    """Tells the core that this thread is only waiting."""
    if _is_x86():
        intrinsic("llvm.x86.sse2.pause", VOID)
    elif isa() is NEON:
        intrinsic("llvm.aarch64.isb", VOID, splat(15, kind=I32))
