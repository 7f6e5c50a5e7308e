"""Matmuls straight from the panels, for a few rows and for experts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from prism.backends.cuda.assembler import FEW, Assembler, Fields, Named, Shape
from prism.backends.cuda.layouts import Layout, layout_of, panel_count
from prism.backends.cuda.sources import TILE, Kernel, kernel
from prism.backends.cuda.unpacking import through_cublas
from prism.graph import Graph, Node, Tensor, ops
from prism.graph.fusion import Fused

_MOST_SIBLINGS = 3
"""The length of `matrices` in multiply.cu."""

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
    few, named = _from_panels(code, nodes), _named(nodes[0])
    many = few if "choices" in named else through_cublas(code, named["x"], nodes)

    def action(count: int, shape: Shape) -> None:
        (few if count <= FEW else many)(count)

    code.emit(nodes[0], action)


def is_sorted(rows: int, experts: int) -> bool:
    """Whether enough rows share an expert to be worth putting in tiles."""
    return rows > experts


def order_of(code: Assembler, choices: Tensor, experts: int) -> int:
    return code.buffer((choices, "order"), choices.nbytes + 4 * TILE * experts)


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


def _named(node: Node) -> Named:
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
    named: Named,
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
