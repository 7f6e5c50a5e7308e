"""Python that writes LLVM IR.

A staged function runs while its kernel is being compiled. Its arguments are `Value`s, and
arithmetic on them emits instructions. Python's own `for` and `if` therefore unroll and specialise,
while `loop` and `when` make a loop or a branch in the machine code. No fast-math flag is ever set,
so sums keep the order in which they are written.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
POINTER = ir.PointerType()

_builder: ContextVar[Any] = ContextVar("builder")
builder = _builder.get

Operand: TypeAlias = "Value | int | float"


@contextmanager
def emitting(ir_builder: Any) -> Iterator[None]:
    token = _builder.set(ir_builder)
    try:
        yield
    finally:
        _builder.reset(token)


def _operator(
    on_integers: str, on_floats: str = "", swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        a, b = _alike(left, right)[:: -1 if swapped else 1]
        return Value(getattr(builder(), on_floats if a.is_float else on_integers)(a.ir, b.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        a, b = _alike(left, right)
        compare = builder().fcmp_ordered if a.is_float else builder().icmp_signed
        return Value(compare(symbol, a.ir, b.ir))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast; `>>` shifts zeros in."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = not isinstance(self.kind, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")
    signed_shift = _operator("ashr")

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known yet: branch on it with `when`")

    def __getitem__(self, lanes: int | slice) -> Value:
        if isinstance(lanes, int):
            return Value(builder().extract_element(self.ir, I32(lanes)))
        return self.shuffle(range(self.lanes)[lanes])

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        indices = vector(I32, len(order))(list(order))
        return Value(
            builder().shuffle_vector(self.ir, (self if other is None else other).ir, indices)
        )

    def to(self, kind: Any, signed: bool = True) -> Value:
        """Converts each lane. Floats never become integers: see `maths.round_to_integer`."""
        if self.is_float:
            convert = "fpext"
        elif not isinstance(kind, ir.IntType):
            convert = "sitofp"
        elif kind.width < self.kind.width:
            convert = "trunc"
        else:
            convert = "sext" if signed else "zext"
        return Value(getattr(builder(), convert)(self.ir, vector(kind, self.lanes)))

    def bits_as(self, kind: Any) -> Value:
        lanes = self.lanes * bits_in(self.kind) // bits_in(kind)
        return Value(builder().bitcast(self.ir, vector(kind, lanes)))


def vector(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


def bits_in(kind: Any) -> int:
    return int(kind.width) if isinstance(kind, ir.IntType) else 16 if kind == F16 else 32


def splat(x: Operand, lanes: int = 0, kind: Any = I64) -> Value:
    """`x` in every lane. `kind` is for a Python number."""
    if not isinstance(x, Value):
        return Value(vector(kind, lanes)([kind(x)] * lanes) if lanes else kind(x))
    if x.lanes == lanes:
        return x
    single = builder().insert_element(vector(x.kind, 1)(ir.Undefined), x.ir, I32(0))
    return Value(single).shuffle([0] * lanes)


def lane_numbers(lanes: int) -> Value:
    return Value(vector(I32, lanes)(list(range(lanes))))


def join(parts: Sequence[Value]) -> Value:
    """Vectors end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    left, right = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return left.shuffle(range(2 * left.lanes), right)


def _alike(*operands: Operand) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max((x.lanes for x in values), default=0)
    return [splat(x, lanes, values[0].kind if values else I64) for x in operands]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    a, b = (splat(x, condition.lanes or x.lanes) for x in _alike(chosen, otherwise))
    return Value(builder().select(condition.ir, a.ir, b.ir))


def intrinsic(name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [x.ir.type for x in arguments])
    function = cgutils.get_or_insert_function(builder().module, kind, name)
    return Value(builder().call(function, [x.ir for x in arguments]))


def lanewise(name: str, *operands: Operand) -> Value:
    """One of LLVM's generic intrinsics whose operands and result all have one type."""
    values = _alike(*operands)
    return intrinsic(f"llvm.{name}.{type_suffix(values[0])}", values[0].ir.type, *values)


def type_suffix(x: Value) -> str:
    return (f"v{x.lanes}" if x.lanes else "") + f"{'if'[x.is_float]}{bits_in(x.kind)}"


def pointer(address: Operand) -> Value:
    return Value(builder().inttoptr(splat(address).ir, POINTER))


def load(kind: Any, address: Operand, lanes: int = 0, mask: Value | None = None) -> Value:
    """Lanes outside the mask are not read, and give zero."""
    if mask is None:
        return Value(builder().load(pointer(address).ir, align=1, typ=vector(kind, lanes)))
    zero = splat(0, lanes, kind)
    name = f"llvm.masked.load.{type_suffix(zero)}.p0"
    return intrinsic(name, zero.ir.type, pointer(address), mask, zero)


def store(address: Operand, x: Value, mask: Value | None = None) -> None:
    if mask is None:
        builder().store(x.ir, pointer(address).ir, align=1)
    else:
        intrinsic(f"llvm.masked.store.{type_suffix(x)}.p0", VOID, x, pointer(address), mask)


def constant_bytes(content: bytes) -> Value:
    """The address of data that becomes part of the kernel."""
    module, name = builder().module, f"data_{hashlib.sha256(content).hexdigest()[:16]}"
    if name not in module.globals:
        cgutils.global_constant(module, name, cgutils.make_bytearray(content)).align = 64
    return Value(builder().ptrtoint(module.globals[name], I64))


def prefetch(address: Operand, level: int = 1) -> None:
    reading, locality, data = (splat(x, kind=I32) for x in (0, 4 - level, 1))
    intrinsic("llvm.prefetch.p0", VOID, pointer(address), reading, locality, data)


def keep_order() -> None:
    """Costs no instruction, but no load or prefetch is moved or reused across this point."""
    builder().fence("seq_cst", "singlethread")


def stack_bytes(count: int) -> Value:
    memory = cgutils.alloca_once(builder(), ir.ArrayType(I8, count))
    memory.align = 64
    return Value(builder().ptrtoint(memory, I64))


class Variable:
    """A value that a loop or a branch may change."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once_value(builder(), initial.ir)

    def get(self) -> Value:
        return Value(builder().load(self._slot))

    def set(self, x: Value) -> None:
        builder().store(x.ir, self._slot)


def loop(stop: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
    bounds = (splat(x).ir for x in (start, stop, step))
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        yield Value(index)


def _truth(condition: Operand) -> Any:
    value = splat(condition)
    return value.ir if value.kind == I1 else builder().icmp_signed("!=", value.ir, value.kind(0))


@contextmanager
def when(condition: Operand) -> Iterator[None]:
    with builder().if_then(_truth(condition)):
        yield


def spans(count: Operand, lanes: int, first: Operand = 0) -> Iterator[tuple[Value, Value | None]]:
    """Covers `count` elements: the body is emitted once for whole vectors, and once with a mask."""
    whole = splat(count) & -lanes
    for start in loop(whole, first, lanes):
        yield start, None
    with when(whole < count):
        yield whole, lane_numbers(lanes) < (count - whole).to(I32)
