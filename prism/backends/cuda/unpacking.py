"""From panels to plain rows: for lookups, and for the matmuls of a prompt, which cuBLAS does."""

from collections.abc import Callable

from prism.backends.cuda.assembler import Assembler, over_rows, row_threads
from prism.backends.cuda.device import Matrix
from prism.backends.cuda.layouts import PANEL, layout_of, panel_count
from prism.backends.cuda.sources import kernel
from prism.formats import F32
from prism.graph import Node, Tensor
from prism.graph.fusion import Fused

_UNPACKED_BYTES = 128 << 20


def unpacker(
    code: Assembler, weight: Tensor, first_panel: int = 0, **fields: int
) -> Callable[[int], None]:
    """What it gives takes a number of the weight's rows."""
    layout = layout_of(weight.type)
    chunks = layout.chunks(weight)
    launch = code.bind(
        kernel("unpack.unpack", layout.header),
        panels=code.panels(weight) + first_panel * layout.panel_bytes(weight),
        chunks=chunks,
        width=weight.width,
        **fields,
    )
    return lambda rows: launch((chunks, -(-rows // PANEL)), 256, rows)


def through_cublas(code: Assembler, x: Tensor, nodes: list[Node]) -> Callable[[int], None]:
    """Weights are unpacked a slice at a time. Float32 ones stay so, since they steer experts."""
    every = [node.op.weights(node) for node in nodes if isinstance(node.op, Fused)]
    halves = any(weight.type != F32 for weights in every for weight in weights)
    layout, tokens = layout_of(every[0][0].type), x.shape[0]
    # Tensor cores want rows that start at multiples of 16 bytes.
    stride = layout.chunks(x) * layout.chunk if halves else x.width
    row_bytes = stride * (2 if halves else 4)
    widest = PANEL * max(panel_count(weights[0]) for weights in every)
    step = min(PANEL * max(_UNPACKED_BYTES // (PANEL * row_bytes), 1), widest)
    narrowed, factors, unpacked, *products = code.scratch(
        halves * tokens * row_bytes,
        4 * tokens,
        step * row_bytes,
        *[4 * tokens * widest] * len(every[0]),
    )
    narrow = code.bind(
        kernel("rows.narrow"),
        **{"x" if x.type == F32 else "groups": code.at(x)},
        halves=narrowed,
        factors=factors,
        width=x.width,
        stride=stride,
    )
    inputs, target = (narrowed, "halves") if halves else (code.at(x), "floats")
    work = []
    for node, weights in zip(nodes, every, strict=True):
        width = node.results[0].width
        slices = [
            (
                unpacker(code, weight, first // PANEL, **{target: unpacked}),
                Matrix(unpacked, min(step, width - first), stride),
                product + 4 * first,
            )
            for weight, product in zip(weights, products, strict=True)
            for first in range(0, width, step)
        ]
        settle = code.bind(
            kernel("rows.settle"),
            finish=code.finish(node),
            **dict(zip(("product", "partner"), products, strict=False)),
            factors=factors if halves else 0,
            stride=widest,
        )
        work.append((slices, settle, width))

    def multiply(count: int) -> None:
        if halves:
            narrow((count,), row_threads(x.width))
        rows = Matrix(inputs, count, stride)
        for slices, settle, width in work:
            for unpack, weight, product in slices:
                unpack(weight.rows)
                code.device.multiply(rows, weight, x.width, halves, Matrix(product, count, widest))
            over_rows(settle, count, width)

    return multiply
