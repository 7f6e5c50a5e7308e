"""The tail that every fused op shares: scale, bias, activation, gate, residual, and the stores."""

from prism.backends.cpu.kernels import Kernel
from prism.backends.cpu.kernels.bridge import call, listed, read, staged
from prism.backends.cpu.kernels.maths import (
    FULL_SCALE,
    LANES,
    TINY,
    activate,
    fold,
    larger,
    larger_magnitude,
    round_to_integer,
)
from prism.backends.cpu.kernels.staging import (
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    Variable,
    lanewise,
    load,
    loop,
    select,
    spans,
    splat,
    stack_bytes,
    store,
    when,
)
from prism.backends.cpu.operands import (
    INT8_HALF_SUMS,
    INT8_SCALE,
    INT8_SUM,
    INT16_SCALE,
    Epilogue,
    Finish,
)
from prism.graph.fusion import INT8, INT8_LONG, INT16
from prism.graph.ops import Activation


def finish() -> Kernel:
    def kernel(
        operands: Value,
        values: Value,
        gates: Value,
        stride: Value,
        first_row: Value,
        rows: Value,
        first_column: Value,
        columns: Value,
        row_list: Value,
        expert: Value,
    ) -> None:
        """Finishes a rectangle of the result from `values` and, if given, `gates` like them.

        With a `row_list`, the rows are those that it names, and all belong to one `expert`.
        """
        op = read(Epilogue, operands)
        for index in loop(rows):
            row = listed(row_list, first_row + index)
            lane = select(row_list > 0, expert, row)
            for offset, mask in spans(columns, LANES):
                source = index * stride + 4 * offset
                gate = select(gates > 0, gates + source, 0)
                x = load(F32, values + source, LANES, mask)
                _finish(op, x, gate, row, lane, first_column + offset, mask)

    return kernel


@staged
def finish_row(finish: Finish, values: Value, row: Value, column: Value, columns: Value) -> None:
    call(finish.kernel, finish.epilogue, values, 0, 0, row, 1, column, columns, 0, 0)


def _finish(
    op: Epilogue,
    values: Value,
    gate: Value,
    row: Value,
    lane: Value,
    column: Value,
    mask: Value | None,
) -> None:
    x, element = Variable(values), row * op.width + column

    def at(base: Operand, index: Operand) -> Value:
        return load(F32, base + 4 * index, LANES, mask)

    with when(op.scale):
        x.set(x.get() * at(op.scale, lane % op.scale_lanes * op.width + column))
    with when(op.bias):
        x.set(x.get() + at(op.bias, lane % op.bias_lanes * op.width + column))
    with when(op.activation):
        for function in Activation:
            with when(splat(op.activation).equals(function.value)):
                x.set(activate(x.get(), function))
    with when(gate):
        x.set(x.get() * at(gate, 0))
    with when(op.gate):
        x.set(x.get() * at(op.gate, element))
    with when(op.residual):
        x.set(x.get() + at(op.residual, element))
    with when(op.result):
        store(op.result + 4 * element, x.get(), mask)
    if mask is None:
        with when(op.int8):
            _store_int8(op, x.get(), element)
        with when(op.int16):
            _store_int16(op.int16 + element // INT16.weights * INT16.size, x.get())


def _store_int16(address: Value, x: Value) -> None:
    scale = lanewise("sqrt", fold(x * x) + TINY) * (1 / FULL_SCALE)
    store(address, round_to_integer(x, 1.0 / scale).to(I16))
    store(address + INT16_SCALE, scale)


def _store_int8(op: Epilogue, x: Value, element: Value) -> None:
    """Holds groups back until all that share a scale are known."""
    held, place = stack_bytes(4 * INT8_LONG.weights), element & (op.int8_run - 1)
    store(held + 4 * place, x)
    with when((place + LANES).equals(op.int8_run)):
        magnitudes = Variable(x)
        for index in loop(place, step=LANES):
            magnitudes.set(larger_magnitude(magnitudes.get(), load(F32, held + 4 * index, LANES)))
        largest = fold(magnitudes.get(), larger_magnitude)
        factor = 127.0 / larger(largest, TINY)
        for index in loop(op.int8_run, step=LANES):
            address = op.int8 + (element - place + index) // INT8.weights * INT8.size
            codes = round_to_integer(load(F32, held + 4 * index, LANES), factor).to(I8)
            store(address, codes)
            store(address + INT8_SCALE, largest * (1 / 127))
            low, high = (0 - fold(half.to(I32)) for half in (codes[:16], codes[16:]))
            store(address + INT8_SUM, low + high)
            store(address + INT8_HALF_SUMS, low)
            store(address + INT8_HALF_SUMS + 4, high)
