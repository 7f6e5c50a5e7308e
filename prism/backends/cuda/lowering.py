"""From each node of a fused, placed graph to its launches."""

import math
from collections.abc import Sequence

import numpy as np

from prism.backends.cuda import products, sequences, unpacking
from prism.backends.cuda.assembler import Assembler, Fields, Named, Shape, over_rows, row_threads
from prism.backends.cuda.sources import kernel
from prism.errors import ModelError
from prism.graph import Node, Tensor, ops
from prism.graph.fusion import Fused
from prism.graph.placement import Copy, TurningAttention

_LONGEST_RUN = 8192
"""Of a Hadamard transform, which must fit in a block's shared memory."""


def lower(code: Assembler, nodes: Sequence[Node], logits: Tensor) -> None:
    """`logits` is the output that a step may want only the best of."""
    for node, *others in products.siblings(nodes):
        match node.op:
            case Copy():
                _copy(code, node, node.results[0] is logits)
            case ops.Lookup():
                _lookup(code, node)
            case ops.Select():
                _select(code, node)
            case ops.Rope() as op:
                sequences.lower_rope(code, node, op)
            case ops.Route():
                _route(code, node)
            case ops.Weigh() as op:
                _weigh(code, node, op)
            case Fused(ops.MatMul() | ops.ExpertMatMul()):
                products.lower_products(code, [node, *others])
            case Fused() as op:
                _fused(code, node, op)
            case op:
                raise NotImplementedError(op)


def _fused(code: Assembler, node: Node, op: Fused) -> None:
    named = op.named(node)
    match op.head:
        case ops.Normalise() as head:
            _normalise(code, node, named, head)
        case ops.Hadamard(run):
            _hadamard(code, node, named, run)
        case ops.Mix():
            _mix(code, node, named)
        case TurningAttention() as head:
            sequences.lower_attention(code, node, named, head)
        case ops.Convolve():
            sequences.lower_convolution(code, node, named)
        case ops.Recur() as head:
            sequences.lower_recurrence(code, node, named, head)
        case ops.Columns(starts):
            table = code.constant(starts, np.array(starts, np.int32))
            _pass(code, node, named["x"], code.finish(node), starts=table)
        case None:
            _pass(code, node, named["x"], code.finish(node))
        case head:
            raise NotImplementedError(head)


def _copy(code: Assembler, node: Node, is_logits: bool) -> None:
    source, target = code.at(node.sources[0]), code.at(node.results[0])
    width = math.prod(node.results[0].shape[1:])
    fields = {"x": source, "result": target, "width": width}
    shortlist = code.bind(kernel("choosing.shortlist"), **fields) if is_logits else None

    def action(count: int, shape: Shape) -> None:
        if shortlist and shape.best:
            shortlist((count,), 1024, shape.best)
        else:
            code.device.copy(target, source, 4 * count * width)

    code.emit(node, action)


def _lookup(code: Assembler, node: Node) -> None:
    ids, table = node.sources
    unpack = unpacking.unpacker(code, table, ids=code.at(ids), floats=code.at(node.results[0]))
    code.emit(node, lambda count, shape: unpack(count))


def _select(code: Assembler, node: Node) -> None:
    (picks, x), (result,) = node.sources, node.results
    _pass(code, node, x, {"result": code.at(result), "width": x.width}, picks=code.at(picks))


def _pass(code: Assembler, node: Node, x: Tensor, finish: Fields, **fields: int) -> None:
    rows = _rows_per_token(node)
    launch = code.bind(
        kernel("rows.pass"),
        finish=finish,
        x=code.at(x),
        rows_per_token=rows,
        x_stride=x.strides[0] // 4,
        **fields,
    )
    code.emit(node, lambda count, shape: over_rows(launch, count * rows, finish["width"]))


def _normalise(code: Assembler, node: Node, named: Named, op: ops.Normalise) -> None:
    launch = code.bind(
        kernel("rows.normalise"),
        finish=code.finish(node),
        **{role: code.at(named.get(role)) for role in ("x", "addend", "sum")},
        kind=op.kind.value,
        eps=op.eps,
    )
    rows, threads = _rows_per_token(node), row_threads(named["x"].width)
    is_folded = node.results[0] in code.folded_norms

    def action(count: int, shape: Shape) -> None:
        if count > 1 or not is_folded:
            launch((count * rows,), threads)

    code.emit(node, action)


def _hadamard(code: Assembler, node: Node, named: Named, run: int) -> None:
    if run > _LONGEST_RUN:
        raise ModelError(f"a GPU rotates runs of up to {_LONGEST_RUN} values, not {run}")
    share = max(run, 256)
    launch = code.bind(
        kernel("rows.hadamard"),
        finish=code.finish(node),
        **{role: code.at(named.get(role)) for role in ("x", "signs")},
        run=run,
        share=share,
        scale=run**-0.5,
    )
    rows, shares, threads = (
        _rows_per_token(node),
        -(-named["x"].width // share),
        min(share // 2, 1024),
    )
    code.emit(node, lambda count, shape: launch((count * rows, shares), threads, shared=4 * share))


def _mix(code: Assembler, node: Node, named: Named) -> None:
    _, slots, width = named["x"].shape
    fields = {role: code.at(named[role]) for role in ("x", "shares")}
    launch = code.bind(kernel("rows.mix"), finish=code.finish(node), **fields, slots=slots)
    code.emit(node, lambda count, shape: over_rows(launch, count, width))


def _route(code: Assembler, node: Node) -> None:
    (scores,), (choices,) = node.sources, node.results
    experts, slots = scores.width, choices.width
    fields = {"scores": code.at(scores), "choices": code.at(choices)}
    route = code.bind(kernel("choosing.route"), **fields, experts=experts, slots=slots)
    order = products.order_of(code, choices, experts)
    sort = code.bind(kernel("choosing.sort"), choices=code.at(choices), order=order)

    def action(count: int, shape: Shape) -> None:
        route((count,), 32)
        if products.is_sorted(count * slots, experts):
            sort((experts,), 32, count * slots)

    code.emit(node, action)


def _weigh(code: Assembler, node: Node, op: ops.Weigh) -> None:
    scores, choices = node.sources
    launch = code.bind(
        kernel("choosing.weigh"),
        scores=code.at(scores),
        choices=code.at(choices),
        result=code.at(node.results[0]),
        experts=scores.width,
        slots=choices.width,
        normalised=op.eps is not None,
        eps=op.eps or 0,
        scale=op.scale,
    )
    code.emit(node, lambda count, shape: launch((count,), 32))


def _rows_per_token(node: Node) -> int:
    return math.prod(node.results[0].shape[1:-1])
