"""From each node of a fused, placed graph to its instructions."""

import math
from collections.abc import Mapping
from functools import partial

from prism.backends.cpu import operands
from prism.backends.cpu.assembler import Assembler
from prism.backends.cpu.memory import round_up
from prism.backends.cpu.operands import (
    ATTENTION_ROWS,
    BLOCK,
    CHUNK,
    CONVOLVE_STRIP,
    HEADER,
    PANEL,
    RECUR_STRIP,
    SPARE_ROWS,
)
from prism.backends.cpu.step import SUMMARY_SLOTS
from prism.backends.interface import Store
from prism.graph import Node, Tensor, ops
from prism.graph.fusion import Fused, RowHead
from prism.graph.tensor import View

# A matmul's item is one panel. Tokens are cut into runs too, if that gives a thread fewer items.
_ITEMS_PER_THREAD, _LEAST_TOKENS = 8, 60
# A row-wise item is about this many values: enough to be worth claiming.
_ROW_ITEM_VALUES = 8192
_NO_MATRIX = operands.Matrix._make([0] * len(operands.Matrix._fields))

Named = Mapping[str, Tensor]


def lower(code: Assembler, node: Node) -> None:
    match node.op:
        case View():
            pass
        case ops.Lookup():
            _lookup(code, node)
        case ops.Select():
            _select(code, node)
        case ops.Rope() as op:
            _rope(code, node, op)
        case ops.Route():
            _route(code, node)
        case ops.Weigh() as op:
            _weigh(code, node, op)
        case Fused() as op:
            named = op.named(node)
            finish = _finish(code, node, named, op.activation)
            match op.head:
                case ops.MatMul() | ops.ExpertMatMul():
                    _matmul(code, node, named, finish)
                case ops.Mix():
                    _mix(code, node, named, finish)
                case ops.Attention() as head:
                    _attention(code, node, named, finish, head)
                case ops.Convolve():
                    _convolve(code, node, named, finish)
                case ops.Recur() as head:
                    _recur(code, node, named, finish, head)
                case head:
                    _row(code, node, named, finish, head)
        case op:
            raise NotImplementedError(op)


def _lookup(code: Assembler, node: Node) -> None:
    ids, table = node.sources
    form = code.weights.form(table)
    record = operands.Lookup(
        ids=code.at(ids),
        table=code.weights.matrix(table),
        wide_bytes=form.wide_bytes,
        read_row=code.kernels.address("packing.read_row", form.wide),
        result=code.at(node.results[0]),
    )
    code.emit(node, "matmul.lookup", record, scratch=record.wide_bytes + record.table.panel_bytes)


def _select(code: Assembler, node: Node) -> None:
    rows, x = node.sources
    width = math.prod(x.shape[1:])
    record = operands.Select(code.at(rows), code.at(x), width, code.at(node.results[0]))
    code.emit(node, "rows.pick", record)


def _rope(code: Assembler, node: Node, op: ops.Rope) -> None:
    (x,) = node.sources
    record = operands.Rope(
        units=code.rows(node),
        per_item=_tokens_per_item(x),
        heads=x.shape[1],
        width=x.width,
        pairs=len(op.frequencies),
        interleaved=op.interleaved,
        positions=code.step.positions,
        turns=code.step.turns(op),
        x=code.at(x),
        result=code.at(node.results[0]),
    )
    code.emit(node, "rows.rope", record, per_item=record.per_item)


def _route(code: Assembler, node: Node) -> None:
    (scores,), (choices,) = node.sources, node.results
    group_bytes = 8 * len(operands.Group._fields) * scores.width
    # A slow thread may read the count of groups late in the step, so each route has its own.
    used = code.buffer(node, 8 + group_bytes + 2 * choices.nbytes)
    record = code.routes[choices] = operands.Route(
        units=code.rows(node),
        experts=scores.width,
        slots=choices.width,
        scores=code.at(scores),
        choices=code.at(choices),
        used=used,
        groups=used + 8,
        token_rows=used + 8 + group_bytes,
        slot_rows=used + 8 + group_bytes + choices.nbytes,
    )
    code.emit(node, "experts.choose", record, scratch=4 * round_up(scores.width, 32))
    code.emit(node, "experts.group", record, code.records.add((1,)), scratch=4 * scores.width)


def _weigh(code: Assembler, node: Node, op: ops.Weigh) -> None:
    scores, choices = node.sources
    record = operands.Weigh(
        experts=scores.width,
        slots=choices.width,
        scores=code.at(scores),
        choices=code.at(choices),
        normalised=op.eps is not None,
        eps=float(op.eps or 0),
        scale=float(op.scale),
        result=code.at(node.results[0]),
    )
    code.emit(node, "experts.weigh", record)


def _finish(
    code: Assembler, node: Node, named: Named, activation: ops.Activation | None
) -> operands.Finish:
    scale, bias = named.get("scale"), named.get("bias")
    epilogue = operands.Epilogue(
        width=node.results[0].width,
        scale=code.at(scale),
        scale_lanes=math.prod(scale.shape[:-1]) if scale else 1,
        bias=code.at(bias),
        bias_lanes=math.prod(bias.shape[:-1]) if bias else 1,
        activation=activation.value if activation else 0,
        gate=code.at(named.get("gate")),
        residual=code.at(named.get("residual")),
        result=code.at(named.get("result")),
        int16=code.at(named.get("int16")),
        int8=code.at(named.get("int8")),
        int8_run=named["int8"].type.weights if "int8" in named else 0,
    )
    return operands.Finish(code.kernels.address("epilogue.finish"), code.records.add(epilogue))


def _row(
    code: Assembler, node: Node, named: Named, finish: operands.Finish, head: RowHead | None
) -> None:
    x, result, norm = named["x"], node.results[0], head if isinstance(head, ops.Normalise) else None
    record = operands.Row(
        units=code.rows(node),
        per_item=_tokens_per_item(result),
        rows_per_token=math.prod(result.shape[1:-1]),
        width=result.width,
        x=code.at(x),
        x_stride=x.strides[0],
        starts=code.records.add(head.starts) if isinstance(head, ops.Columns) else 0,
        addend=code.at(named.get("addend")),
        sum=code.at(named.get("sum")),
        norm=norm.kind.value if norm else 0,
        eps=float(norm.eps if norm else 0),
        hadamard_run=head.run if isinstance(head, ops.Hadamard) else 0,
        signs=code.at(named.get("signs")),
        finish=finish,
    )
    scratch = 4 * round_up(result.width, 32)
    code.emit(node, "rows.row_op", record, per_item=record.per_item, scratch=scratch)


def _matmul(code: Assembler, node: Node, named: Named, finish: operands.Finish) -> None:
    x, weight, partner = named["x"], named["weight"], named.get("partner")
    forms = [code.weights.form(matrix, x.type) for matrix in (weight, partner or weight)]
    panels = forms[0].panels
    runs = -(-_ITEMS_PER_THREAD * code.step.threads // panels)
    record = operands.MatMul(
        units=code.rows(node),
        per_item=round_up(-(-x.shape[0] // runs), _LEAST_TOKENS),
        x=code.at(x),
        x_stride=x.strides[-2],
        weight=code.weights.matrix(weight, x.type),
        partner=code.weights.matrix(partner, x.type) if partner else _NO_MATRIX,
        wide_bytes=max(form.wide_bytes for form in forms),
        finish=finish,
    )
    units, per_item = record.units, record.per_item
    if "choices" in named:
        route = code.routes[named["choices"]]
        units, per_item = route.used, 1
        record = record._replace(
            per_item=x.shape[0],
            groups=route.groups,
            x_rows=route.slot_rows if len(x.shape) == 3 else route.token_rows,
            result_rows=route.slot_rows,
        )
    products = 2 * (record.per_item + SPARE_ROWS) * 4 * PANEL
    scratch = products + record.wide_bytes + max(form.panel_bytes for form in forms)
    code.emit(node, "matmul.multiply", record, units, per_item, panels, scratch)


def _mix(code: Assembler, node: Node, named: Named, finish: operands.Finish) -> None:
    x = named["x"]
    record = operands.Mix(x.shape[1], x.width, code.at(x), code.at(named["shares"]), finish)
    code.emit(node, "experts.mix", record, scratch=4 * x.width)


def _attention(
    code: Assembler, node: Node, named: Named, finish: operands.Finish, op: ops.Attention
) -> None:
    query, key, value, step = named["x"], named["key"], named["value"], code.step
    (tokens, query_heads, _), kv_heads = query.shape, key.shape[1]
    row_bytes = 4 * round_up(max(key.width, value.width), 32)
    emit = partial(code.emit, node, parts=kv_heads, choices=(op.bits,))
    if step.paging.is_new(op, key, value):
        heads = code.layers[op.layer] = step.add_layer(op, kv_heads, key.width, value.width)
        store = operands.Store(step.block_count, step.blocks, heads, code.at(key), code.at(value))
        emit("pages.remember", store, store.units, scratch=row_bytes)
    heads = code.layers[op.layer]

    summary_bytes = HEADER + heads.value_stride
    record = operands.Attend(
        units=step.parts,
        splits=step.splits,
        blocks=step.blocks,
        heads=heads,
        group=query_heads // kv_heads,
        scale=float(op.scale),
        softcap=float(op.softcap),
        causal=op.causal,
        sinks=code.at(named.get("sinks")),
        query=code.at(query),
        query_stride=HEADER + 2 * round_up(key.width, 32),
        summary_bytes=summary_bytes,
        # Layers can share these, since each one's attention waits for the last one's result.
        summaries=code.buffer("summaries", SUMMARY_SLOTS * query_heads * summary_bytes),
        arrivals=code.buffer("counters", 64 * tokens * kv_heads),
        finish=finish,
    )
    scratch = ATTENTION_ROWS * (4 * CHUNK + summary_bytes) + row_bytes
    scratch += BLOCK * record.group * (summary_bytes + record.query_stride)
    emit("attention.attend", record, record.units, scratch=scratch)


def _convolve(code: Assembler, node: Node, named: Named, finish: operands.Finish) -> None:
    taps, channels = named["taps"].shape
    record = operands.Convolve(
        units=code.step.span_count,
        spans=code.step.spans,
        state=code.step.paging.reserve(Store.RECURRENT, 4 * (taps - 1) * channels),
        channels=channels,
        taps=taps,
        weights=code.at(named["taps"]),
        x=code.at(named["x"]),
        finish=finish,
    )
    strips, scratch = -(-channels // CONVOLVE_STRIP), 4 * CONVOLVE_STRIP
    code.emit(node, "recurrence.convolve", record, record.units, parts=strips, scratch=scratch)


def _recur(
    code: Assembler, node: Node, named: Named, finish: operands.Finish, op: ops.Recur
) -> None:
    (_, key_heads, key_width), (_, heads, value_width) = named["key"].shape, named["value"].shape
    strips = heads * -(-value_width // RECUR_STRIP)
    record = operands.Recur(
        units=code.step.span_count,
        spans=code.step.spans,
        state=code.step.paging.reserve(Store.RECURRENT, strips * key_width * 4 * RECUR_STRIP),
        heads=heads,
        key_heads=key_heads,
        key_width=key_width,
        value_width=value_width,
        delta=op.delta,
        tiled=op.tiled,
        query=code.at(named["x"]),
        **{role: code.at(named[role]) for role in ("key", "value", "decay", "rate")},
        finish=finish,
    )
    code.emit(
        node, "recurrence.recur", record, record.units, parts=strips, scratch=12 * RECUR_STRIP
    )


def _tokens_per_item(x: Tensor) -> int:
    return max(1, _ROW_ITEM_VALUES // math.prod(x.shape[1:]))
