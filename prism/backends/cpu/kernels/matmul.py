"""The instructions that read a weight matrix. Kernels for its type are called by address."""

from prism.backends.cpu.kernels import Kernel
from prism.backends.cpu.kernels.bridge import (
    call,
    inlined,
    load_index,
    load_integer,
    read,
    record_bytes,
)
from prism.backends.cpu.operands import PANEL, SPARE_ROWS, Group, Lookup, MatMul, Matrix, Pack

ROW_BYTES, GROUP_BYTES = 4 * PANEL, record_bytes(Group)


@inlined
def _panel_count(matrix: Matrix) -> int:
    return (matrix.rows + PANEL - 1) // PANEL


@inlined
def _pack(matrix: Matrix, number: int, destination: int) -> None:
    expert, index = divmod(number, _panel_count(matrix))
    rows = matrix.raw + expert * matrix.expert_bytes + index * PANEL * matrix.row_bytes
    call(matrix.pack, rows, matrix.row_bytes, matrix.rows - index * PANEL, destination)


@inlined
def _panel(matrix: Matrix, number: int, scratch: int) -> int:
    if matrix.panels:
        return matrix.panels + number * matrix.panel_bytes
    _pack(matrix, number, scratch)
    return scratch


@inlined
def _widened(matrix: Matrix, panel: int, scratch: int) -> int:
    if not matrix.widen:
        return panel
    call(matrix.widen, panel, matrix.width, scratch)
    return scratch


def pack() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        op = read(Pack, operands)
        index = op.first_panel + item
        _pack(op.matrix, index, op.matrix.panels + index * op.matrix.panel_bytes)

    return kernel


def multiply() -> Kernel:
    def kernel(operands: int, item: int, scratch: int) -> None:
        """One panel for a run of tokens. Scratch holds two products, a wide panel and a panel."""
        op = read(MatMul, operands)
        run, index = divmod(item, _panel_count(op.weight))
        if op.groups:
            expert, first, tokens = read(Group, op.groups + run * GROUP_BYTES)
            x, x_rows = op.x, op.x_rows + 4 * first
        else:
            expert, first = 0, run * op.per_item
            tokens = min(op.per_item, load_integer(op.units) - first)
            x, x_rows = op.x + first * op.x_stride, 0
        number = expert * _panel_count(op.weight) + index
        product_bytes = (op.per_item + SPARE_ROWS) * ROW_BYTES
        wide = scratch + 2 * product_bytes

        for side in range(2 if op.partner.rows else 1):
            matrix = op.partner if side else op.weight
            panel, multiply = _panel(matrix, number, wide + op.wide_bytes), matrix.multiply
            upcoming = panel + matrix.panel_bytes
            if tokens >= matrix.widen_from:
                panel, multiply = _widened(matrix, panel, wide), matrix.multiply_wide
            out, width, size = scratch + side * product_bytes, matrix.width, matrix.panel_bytes
            call(multiply, panel, width, x, op.x_stride, x_rows, tokens, out, upcoming, size)

        gates = scratch + product_bytes if op.partner.rows else 0
        column = index * PANEL
        columns = min(PANEL, op.weight.rows - column)
        finish, tail, rows = op.finish.kernel, op.finish.epilogue, op.result_rows
        call(finish, tail, scratch, gates, ROW_BYTES, first, tokens, column, columns, rows, expert)

    return kernel


def lookup() -> Kernel:
    def kernel(operands: int, token: int, scratch: int) -> None:
        op = read(Lookup, operands)
        table, wanted = op.table, load_index(op.ids, token)
        if table.panels:
            panel, row = table.panels + wanted // PANEL * table.panel_bytes, wanted % PANEL
        else:
            panel, row = scratch + op.wide_bytes, 0
            call(table.pack, table.raw + wanted * table.row_bytes, table.row_bytes, 1, panel)
        wide = _widened(table, panel, scratch)
        call(op.read_row, wide, row, table.width, op.result + 4 * token * table.width)

    return kernel
