"""Matmuls: our own kernel for a few rows and for experts, and cuBLAS for prompts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from prism.backends.cuda.assembler import FEW, Assembler, Fields, Shape, over_rows, row_threads
from prism.backends.cuda.device import Matrix
from prism.backends.cuda.layouts import PANEL, Layout, layout_of, panel_count
from prism.backends.cuda.sources import TILE, Kernel, kernel
from prism.formats import F32
from prism.graph import Graph, Node, Tensor, ops
from prism.graph.fusion import Fused

_MOST_SIBLINGS = 3
"""The length of `matrices` in multiply.cu."""
_UNPACKED_BYTES = 128 << 20

Multiply = Callable[[int], None]
"""Takes the number of tokens."""


def siblings(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes in order, with runs of matmuls that can share a launch together.

    They read no activation but their shared input, so no result can lie on another's source.
    """

    def key(node: Node) -> object:
        if _is_matmul(node):
            named = _named(node)
            if not named.keys() & {"partner", "gate", "residual"}:
                return named["x"], named["weight"].type
        return node

    for run in (list(run) for _, run in groupby(nodes, key)):
        for first in range(0, len(run), _MOST_SIBLINGS):
            yield run[first : first + _MOST_SIBLINGS]


def folded_norms(graph: Graph) -> dict[Tensor, Node]:
    """By their results, the norms that a step of one token leaves to the matmuls after them."""
    last_read = {x.root: index for index, node in enumerate(graph.nodes) for x in node.sources}
    others = {x for node in graph.nodes if not _is_matmul(node) for x in node.sources}
    found = {}
    for node in graph.nodes:
        match node.op:
            case Fused(ops.Normalise(ops.Norm.RMS), None, ("x", "scale"), ("int8",)):
                (x, _), (result,) = node.sources, node.results
                # The plan must keep x for longer than the matmuls, as it does for a residual.
                if result not in others and last_read[x.root] > last_read[result]:
                    found[result] = node
    return found


def lower_products(code: Assembler, nodes: list[Node]) -> None:
    few = _from_panels(code, nodes)
    many = few if "choices" in _named(nodes[0]) else _through_cublas(code, nodes)

    def action(count: int, shape: Shape) -> None:
        (few if count <= FEW else many)(count)

    code.emit(nodes[0], action)


def is_sorted(rows: int, experts: int) -> bool:
    """Whether enough rows share an expert to be worth putting in tiles."""
    return rows > experts


def order_of(code: Assembler, choices: Tensor, experts: int) -> int:
    return code.buffer((choices, "order"), choices.nbytes + 4 * TILE * experts)


def unpacker(code: Assembler, weight: Tensor, first_panel: int = 0, **fields: int) -> Multiply:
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


def multiply_kernel(layout: Layout, tile: int) -> Kernel:
    return kernel("multiply.multiply", layout.header, TOKENS=tile, WARPS=_most_warps(layout, tile))


def _most_warps(layout: Layout, tile: int) -> int:
    """On a processor: as many as leave each enough registers (96, 128 or 168) to spill none."""
    return 12 if tile > 1 else 20 if layout.is_plain and layout.words <= 44 else 16


def _is_matmul(node: Node) -> bool:
    return isinstance(node.op, Fused) and isinstance(node.op.head, ops.MatMul)


def _norm(code: Assembler, node: Node | None) -> Fields:
    match node:
        case Node(Fused(ops.Normalise(eps=eps)), (x, gains)):
            return {"x": code.at(x), "gains": code.at(gains), "width": x.width, "eps": eps}
    return {}


def _named(node: Node) -> dict[str, Tensor]:
    assert isinstance(node.op, Fused)
    return node.op.named(node)


def _from_panels(code: Assembler, nodes: list[Node]) -> Multiply:
    named = _named(nodes[0])
    weight, partner = named["weight"], named.get("partner")
    if partner is None or partner.type == weight.type:
        parts = [(_named(node)["weight"], code.finish(node)) for node in nodes]
        return _multiplier(code, named, parts, partner)
    # A kernel reads one type, so this partner goes first, and comes back as a gate.
    result = nodes[0].results[0]
    (gate,) = code.scratch(Tensor(result.shape).nbytes)
    first = _multiplier(code, named, [(partner, {"result": gate, "width": result.width})])
    second = _multiplier(code, named, [(weight, code.finish(nodes[0]) | {"gate": gate})])

    def both(count: int) -> None:
        first(count)
        second(count)

    return both


def _multiplier(
    code: Assembler,
    named: dict[str, Tensor],
    parts: list[tuple[Tensor, Fields]],
    partner: Tensor | None = None,
) -> Multiply:
    x, choices, weight = named["x"], named.get("choices"), parts[0][0]
    layout, sides = layout_of(weight.type), 2 if partner else 1
    slots, experts = (choices.width, weight.shape[0]) if choices else (1, 0)
    chunks, panels = layout.chunks(weight), sum(panel_count(part) for part, _ in parts)
    fields = {
        "matrices": [
            {
                "finish": finish,
                "weight": code.panels(part),
                "partner": code.panels(partner) if partner else 0,
                "panels": panel_count(part),
            }
            for part, finish in parts
        ],
        "norm": _norm(code, code.folded_norms.get(x)),
        "x": code.at(x),
        "choices": code.at(choices),
        "order": order_of(code, choices, experts) if choices else 0,
        "x_words": x.strides[-2] // 4,
        "rows_per_x": slots if len(x.shape) == 2 else 1,
        "chunks": chunks,
    }
    launches = {tile: code.bind(multiply_kernel(layout, tile), **fields) for tile in (1, TILE)}

    def multiply(count: int) -> None:
        rows = count * slots
        if choices and is_sorted(rows, experts):
            tile, tiles = TILE, rows // TILE + experts
        else:
            tile = 1 if choices or rows == 1 else TILE
            tiles = -(-rows // tile)
        # If all blocks fit on the device at once, none is left to run alone at the end.
        blocks = -(-tiles * panels // code.device.processors)
        rounds = -(-chunks // (max(_most_warps(layout, tile) // blocks, 2) // sides))
        warps = sides * -(-chunks // rounds)
        shared = warps * tile * 4 * layout.input_words
        launches[tile]((tiles, panels), 32 * warps, rows, shared=shared)

    return multiply


def _through_cublas(code: Assembler, nodes: list[Node]) -> Multiply:
    """Weights are unpacked a slice at a time. Float32 ones stay so, since they steer experts."""
    x, device = _named(nodes[0])["x"], code.device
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
                device.multiply(rows, weight, x.width, halves, Matrix(product, count, widest))
            over_rows(settle, count, width)

    return multiply
