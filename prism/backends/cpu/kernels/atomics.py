"""Sequentially consistent operations on 64-bit cells."""

from prism.backends.cpu.kernels.bridge import staged_integer
from prism.backends.cpu.kernels.staging import I64, Value, builder, pointer


@staged_integer
def atomic_load(address: Value) -> Value:
    return Value(builder().load_atomic(pointer(address).ir, "seq_cst", 8, typ=I64))


@staged_integer
def atomic_add(address: Value, amount: Value) -> Value:
    """Returns the old value."""
    return Value(builder().atomic_rmw("add", pointer(address).ir, amount.ir, "seq_cst"))


@staged_integer
def atomic_swap(address: Value, new: Value) -> Value:
    return Value(builder().atomic_rmw("xchg", pointer(address).ir, new.ir, "seq_cst"))
