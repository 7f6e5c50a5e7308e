"""Joins plain Numba to staged code, and gives it raw memory, records and calls by address."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, get_type_hints

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from prism.backends.cpu.kernels.staging import (
    F32,
    I32,
    I64,
    Operand,
    Value,
    Variable,
    builder,
    emitting,
    load,
    loop,
    prefetch,
    splat,
    store,
    when,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=tuple[Any, ...])


def inlined(function: Function) -> Function:
    """A helper in plain Numba. It is compiled afresh in each kernel, for that one's target."""
    return cast(Function, njit(inline="always")(function))


def staged(function: Callable[..., None]) -> Callable[..., None]:
    """Lets Numba code call a staged function that returns nothing."""
    return _register(function, lambda arguments: types.void)


def staged_integer(function: Callable[..., Any]) -> Callable[..., Any]:
    return _register(function, lambda arguments: types.int64)


def _register(function: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return result(arguments)(*map(types.unliteral, arguments))

    def lower(context: Any, ir_builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        with emitting(ir_builder):
            returned = function(*map(_from_numba, signature.args, arguments))
            return _to_numba(context, signature.return_type, returned)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def integer_type(bits: int) -> Any:
    """Numba code hands this to a staged function, which gets `I8`, `I16` and so on."""
    return types.Integer.from_bitwidth(bits)


def _from_numba(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.NumberClass):
        return ir.IntType(kind.instance_type.bitwidth)
    if isinstance(kind, types.NamedTupleClass):
        return kind.instance_class
    if isinstance(kind, types.BaseNamedTuple):
        fields = cgutils.unpack_tuple(builder(), value)
        return kind.instance_class(*map(_from_numba, kind, fields))
    return Value(value)


def _to_numba(context: Any, kind: Any, returned: Any) -> Any:
    if returned is None:
        return context.get_dummy_value()
    if isinstance(returned, tuple):
        fields = [_to_numba(context, *pair) for pair in zip(kind, returned, strict=True)]
        return context.make_tuple(builder(), kind, fields)
    return splat(returned).ir


def _field_types(record: Any) -> list[Any]:
    return list(get_type_hints(record).values())


def _numba_type(field: Any) -> Any:
    if field in (int, float):
        return types.int64 if field is int else types.float32
    return types.BaseTuple.from_types([_numba_type(x) for x in _field_types(field)], field)


def record_bytes(field: Any) -> int:
    return 8 if field in (int, float) else sum(map(record_bytes, _field_types(field)))


def read(record: type[Record], address: Operand) -> Record:
    """Loads one of the records of `operands`."""
    fields: list[Any] = []
    for field in _field_types(record):
        if field is int:
            fields.append(load(I64, address))
        elif field is float:
            double = load(ir.DoubleType(), address)
            fields.append(Value(builder().fptrunc(double.ir, F32)))
        else:
            fields.append(read(field, address))
        address = address + record_bytes(field)
    return record(*fields)


_register(read, lambda arguments: _numba_type(arguments[0].instance_class))


@staged_integer
def call(function: Operand, *arguments: Operand) -> Value:
    """Calls a kernel, or any C function of integers, by its address."""
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    target = builder().inttoptr(splat(function).ir, kind.as_pointer())
    return Value(builder().call(target, [splat(x).to(I64, signed=False).ir for x in arguments]))


@staged_integer
def load_integer(address: Operand) -> Value:
    return load(I64, address)


@staged
def store_integer(address: Value, x: Value) -> None:
    store(address, x)


@staged
def store_index(indices: Value, index: Value, x: Value) -> None:
    store(indices + 4 * index, x.to(I32))


@staged_integer
def load_index(indices: Operand, index: Value) -> Value:
    return load(I32, indices + 4 * index).to(I64)


def listed(rows: Operand, index: Value) -> Value:
    """Entry `index` of a list of 32-bit numbers, or just `index` if there is no list."""
    row = Variable(index)
    with when(rows):
        row.set(load_index(rows, index))
    return row.get()


@staged
def prefetch_run(address: Operand, count: Operand) -> None:
    for line in loop(count, step=64):
        prefetch(address + line)
