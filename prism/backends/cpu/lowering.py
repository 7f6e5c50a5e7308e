"""From a fused, placed graph to a flat table of instructions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prism.backends.cpu import operands
from prism.backends.cpu.memory import allocate, round_up
from prism.backends.cpu.native import Kernels
from prism.backends.cpu.operands import ATTENTION_ROWS, BLOCK, CHUNK, PANEL, SPARE_ROWS, Instruction
from prism.backends.cpu.pool import Records
from prism.backends.cpu.step import SUMMARY_SLOTS, Step
from prism.backends.cpu.weights import Weights
from prism.formats.fields import Bytes
from prism.graph import Node, Tensor, ops
from prism.graph.fusion import Fused
from prism.graph.plan import Binding
from prism.graph.tensor import View

# A matmul's item is one panel. Tokens are cut into runs too, if that gives a thread fewer items.
_ITEMS_PER_THREAD, _LEAST_TOKENS = 8, 60
# A row-wise item is about this many values: enough to be worth claiming.
_ROW_ITEM_VALUES = 8192
_NO_MATRIX = operands.Matrix._make([0] * len(operands.Matrix._fields))

Named = Mapping[str, Tensor]


@dataclass(frozen=True)
class Lowered:
    node: Node
    kernel: str
    instruction: Instruction


class Lowering:
    """Owns the records that its instructions point to."""

    def __init__(self, kernels: Kernels, binding: Binding, weights: Weights, step: Step) -> None:
        self.table: list[Lowered] = []
        self.scratch_bytes = 0
        self._kernels, self._binding, self._weights, self._step = kernels, binding, weights, step
        self._records = Records()
        self._addresses: dict[Tensor | None, int] = {None: 0}
        self._buffers: dict[tuple[str, int], Bytes] = {}
        # The bytes that were read, and written, since the last barrier.
        self._read: list[range] = []
        self._written: list[range] = []

    def add(self, node: Node) -> None:
        match node.op:
            case View():
                pass
            case ops.Lookup():
                self._lookup(node)
            case ops.Select():
                self._select(node)
            case ops.Rope() as op:
                self._rope(node, op)
            case Fused() as op:
                named = dict(zip(op.inputs + op.outputs, node.sources + node.results, strict=True))
                match op.head:
                    case ops.MatMul():
                        self._matmul(node, named)
                    case ops.Attention() as head:
                        self._attention(node, named, head)
                    case head:
                        self._row(node, named, head)
            case op:
                raise NotImplementedError(op)

    def clear_counters(self) -> None:
        """An interrupted step may have left some half counted."""
        for (name, _), buffer in self._buffers.items():
            if name == "arrivals":
                buffer[:] = 0

    def _lookup(self, node: Node) -> None:
        ids, table = node.sources
        wide_bytes = self._weights.wide_bytes(table)
        record = operands.Lookup(
            ids=self._at(ids),
            table=self._weights.matrix(table, multiplied=False),
            wide_bytes=wide_bytes,
            read_row=self._kernels.address("packing.read_row", self._weights.formats(table)[2]),
            result=self._at(node.results[0]),
        )
        scratch = wide_bytes + self._weights.panel_bytes(table)
        self._emit(node, "matmul.lookup", record, self._count(node), scratch=scratch)

    def _select(self, node: Node) -> None:
        rows, x = node.sources
        width = math.prod(x.shape[1:])
        record = operands.Select(self._at(rows), self._at(x), width, self._at(node.results[0]))
        self._emit(node, "rows.pick", record, self._count(node))

    def _rope(self, node: Node, op: ops.Rope) -> None:
        (x,) = node.sources
        record = operands.Rope(
            units=self._count(node),
            per_item=_tokens_per_item(x),
            heads=x.shape[1],
            width=x.width,
            pairs=len(op.frequencies),
            interleaved=op.interleaved,
            positions=self._step.positions,
            turns=self._step.turns(op),
            x=self._at(x),
            result=self._at(node.results[0]),
        )
        self._emit(node, "rows.rope", record, record.units, record.per_item)

    def _row(self, node: Node, named: Named, head: ops.Normalise | ops.Hadamard | None) -> None:
        x, norm = named["x"], head if isinstance(head, ops.Normalise) else None
        record = operands.Row(
            units=self._count(node),
            per_item=_tokens_per_item(x),
            rows_per_token=math.prod(x.shape[1:-1]),
            width=x.width,
            x=self._at(x),
            addend=self._at(named.get("addend")),
            sum=self._at(named.get("sum")),
            norm=norm.kind.value if norm else 0,
            eps=float(norm.eps if norm else 0),
            hadamard_run=head.run if isinstance(head, ops.Hadamard) else 0,
            signs=self._at(named.get("signs")),
            finish=self._finish(node, named),
        )
        self._emit(
            node,
            "rows.row_op",
            record,
            record.units,
            record.per_item,
            scratch=4 * round_up(x.width, 32),
        )

    def _matmul(self, node: Node, named: Named) -> None:
        x, weight, partner = named["x"], named["weight"], named.get("partner")
        both, panels = (weight, partner or weight), -(-weight.shape[0] // PANEL)
        runs = -(-_ITEMS_PER_THREAD * self._step.threads // panels)
        record = operands.MatMul(
            units=self._count(node),
            per_item=round_up(-(-x.shape[0] // runs), _LEAST_TOKENS),
            x=self._at(x),
            x_stride=x.strides[0],
            weight=self._weights.matrix(weight),
            partner=self._weights.matrix(partner) if partner else _NO_MATRIX,
            wide_bytes=max(map(self._weights.wide_bytes, both)),
            finish=self._finish(node, named),
        )
        products = 2 * (record.per_item + SPARE_ROWS) * 4 * PANEL
        scratch = products + record.wide_bytes + max(map(self._weights.panel_bytes, both))
        self._emit(node, "matmul.multiply", record, record.units, record.per_item, panels, scratch)

    def _attention(self, node: Node, named: Named, op: ops.Attention) -> None:
        query, key, value, step = named["x"], named["key"], named["value"], self._step
        tokens, query_heads, _ = query.shape
        heads = step.add_layer(key.shape[1], key.width, value.width)
        store = operands.Store(step.block_count, step.blocks, heads, self._at(key), self._at(value))
        scratch = 2 * round_up(max(key.width, value.width), 32)
        self._emit(node, "attention.remember", store, store.units, 1, heads.kv_heads, scratch)

        summary_bytes = 64 + heads.value_stride
        record = operands.Attend(
            units=step.parts,
            splits=step.splits,
            blocks=step.blocks,
            heads=heads,
            group=query_heads // heads.kv_heads,
            scale=float(op.scale),
            query=self._at(query),
            query_stride=64 + 2 * round_up(key.width, 32),
            summary_bytes=summary_bytes,
            summaries=self._buffer("summaries", SUMMARY_SLOTS * query_heads * summary_bytes),
            arrivals=self._buffer("arrivals", 64 * tokens * heads.kv_heads),
            finish=self._finish(node, named),
        )
        scratch = ATTENTION_ROWS * (4 * CHUNK + summary_bytes)
        scratch += BLOCK * record.group * (summary_bytes + record.query_stride)
        # Both halves claim the node's result, so a barrier parts them.
        self._emit(node, "attention.attend", record, record.units, 1, heads.kv_heads, scratch)

    def _finish(self, node: Node, named: Named) -> operands.Finish:
        assert isinstance(node.op, Fused)
        scale, bias = named.get("scale"), named.get("bias")
        epilogue = operands.Epilogue(
            width=node.results[0].width,
            scale=self._at(scale),
            scale_lanes=math.prod(scale.shape[:-1]) if scale else 1,
            bias=self._at(bias),
            bias_lanes=math.prod(bias.shape[:-1]) if bias else 1,
            activation=node.op.activation.value if node.op.activation else 0,
            gate=self._at(named.get("gate")),
            residual=self._at(named.get("residual")),
            result=self._at(named.get("result")),
            int8=self._at(named.get("int8")),
            int8_run=named["int8"].type.weights if "int8" in named else 0,
        )
        return operands.Finish(
            self._kernels.address("epilogue.finish"), self._records.add(epilogue)
        )

    def _emit(
        self,
        node: Node,
        kernel: str,
        record: tuple[Any, ...],
        count: int,
        per_item: int = 1,
        parts: int = 1,
        scratch: int = 0,
    ) -> None:
        reads, writes = self._extents(node.sources), self._extents(node.results)
        barrier = _overlap(writes, self._read) or _overlap(reads + writes, self._written)
        if barrier:
            self._read, self._written = [], []
        self._read += reads
        self._written += writes
        self.scratch_bytes = max(self.scratch_bytes, scratch)
        address, operands = self._kernels.address(kernel), self._records.add(record)
        instruction = Instruction(address, operands, count, per_item, parts, barrier)
        self.table.append(Lowered(node, kernel, instruction))

    def _extents(self, tensors: Iterable[Tensor]) -> list[range]:
        placed = (x for x in tensors if x.root.data is None)
        return [range(self._at(x), self._at(x) + x.nbytes) for x in placed]

    def _at(self, tensor: Tensor | None) -> int:
        if tensor and tensor not in self._addresses:
            self._addresses[tensor] = self._binding[tensor].ctypes.data
        return self._addresses[tensor]

    def _count(self, node: Node) -> int:
        return self._step.count(node.results[0].rows)

    def _buffer(self, name: str, nbytes: int) -> int:
        """Memory that all layers of one shape share. Each attention starts with a barrier."""
        if (name, nbytes) not in self._buffers:
            self._buffers[name, nbytes] = allocate(nbytes)
        return int(self._buffers[name, nbytes].ctypes.data)


def _tokens_per_item(x: Tensor) -> int:
    return max(1, _ROW_ITEM_VALUES // math.prod(x.shape[1:]))


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
