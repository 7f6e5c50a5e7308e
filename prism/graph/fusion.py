"""The pass that merges plain ops into the few that backends run, so that models stay plain."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prism.formats import BlockFormat, ElementType
from prism.graph import ops
from prism.graph.rewrite import Copies, select_early
from prism.graph.tensor import Graph, Node, Op, Tensor, View

INT8 = ElementType("INT8", 32, 48)
"""What a quantised matmul reads: groups of 32 signed bytes, each with a scale and sums."""

Head = ops.MatMul | ops.Normalise | ops.Hadamard | ops.Attention
_ROLES = {
    ops.MatMul: ("x", "weight"),
    ops.Normalise: ("x",),
    ops.Hadamard: ("x", "signs"),
    ops.Attention: ("x", "key", "value"),
}


@dataclass(frozen=True)
class Fused(Op):
    """result = activation(head * scale + bias) * gate + residual, where each part is optional.

    `inputs` and `outputs` name the node's sources and results. The head is one of:

    - `MatMul`, of "x" and "weight". With a "partner", the gate is x times that second weight.
    - `Normalise`, of "x" or of x + "addend". That "sum" can be an output. This is the row op.
    - `Hadamard`, of "x" and any "signs".
    - `Attention`, of "x", "key" and "value".
    - None, which passes "x" on.

    The outputs are "result" in float32, or "int8" for a quantised matmul, or both.
    """

    head: Head | None
    activation: ops.Activation | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def overwrites(self, slot: int) -> bool:
        if self.inputs[slot] in ("x", "addend"):
            return not isinstance(self.head, ops.MatMul | ops.Attention)
        return self.inputs[slot] == "residual" and self.outputs[0] == "result"


@dataclass(eq=False)
class _Group:
    """A fused node to be, in terms of the plain graph's tensors."""

    result: Tensor
    head: Head | None = None
    activation: ops.Activation | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    sum: Tensor | None = None

    @property
    def reads_int8(self) -> bool:
        return "weight" in self.inputs and _is_quantised(self.inputs["weight"])


def fuse(graph: Graph) -> Graph:
    """An equivalent graph of `Fused` nodes, views, and the ops that do not fuse."""
    graph = select_early(graph)
    fused = _build(_Matcher(graph).groups(), graph)
    # Level by level, independent nodes such as the three projections are neighbours. They can
    # then share one barrier.
    depth: dict[Node | None, int] = {None: 0}
    for node in fused.nodes:
        depth[node] = max(depth[x.node] for x in node.sources) + (not isinstance(node.op, View))
    fused.nodes.sort(key=depth.__getitem__)
    return fused


class _Matcher:
    """Walks back from each result, and peels off the stages of `Fused` from last to first."""

    def __init__(self, graph: Graph) -> None:
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.sources)])
        self.taken: set[Node] = set()

    def groups(self) -> list[_Group | Node]:
        found: dict[Tensor, _Group | Node] = {}
        for node in reversed(self.order):
            if node not in self.taken:
                group = self.match(node.results[0])
                found[node.results[0]] = group if node in self.taken else node
        for norm in list(found.values()):
            if isinstance(norm, _Group) and isinstance(norm.head, ops.Normalise):
                self.absorb_sum(norm, found)
        return list(reversed(found.values()))

    def match(self, result: Tensor) -> _Group:
        group, x = _Group(result), result

        def take(accepts: Callable[[Node], bool]) -> Node | None:
            if x.node and (x is result or self.uses[x] == 1) and accepts(x.node):
                self.taken.add(x.node)
                return x.node
            return None

        def peel(op: Op, role: str, is_weight: bool) -> Tensor:
            node = take(lambda n: n.op == op and (n.sources[1].data is not None) == is_weight)
            if not node:
                return x
            inner, group.inputs[role] = sorted(node.sources, key=self.promise, reverse=True)
            return inner

        x = peel(ops.Add(), "residual", is_weight=False)
        x = peel(ops.Multiply(), "gate", is_weight=False)
        if (node := take(lambda n: isinstance(n.op, ops.Activate))) is not None:
            assert isinstance(node.op, ops.Activate)
            group.activation, x = node.op.function, node.sources[0]
        x = peel(ops.Add(), "bias", is_weight=True)
        x = peel(ops.Multiply(), "scale", is_weight=True)

        node = take(lambda n: isinstance(n.op, Head))
        if node is None:
            group.inputs["x"] = x
            return group
        assert isinstance(node.op, Head)
        group.head = node.op
        group.inputs.update(zip(_ROLES[type(node.op)], node.sources, strict=False))
        if isinstance(node.op, ops.MatMul) and "gate" in group.inputs:
            self.pair(group)
        return group

    def promise(self, x: Tensor) -> tuple[bool, bool, bool, int]:
        """Ranks the two sides of a sum or product: the chain goes on through the higher."""
        if x.node is None:
            return False, False, x.data is None, 0
        return self.uses[x] == 1, isinstance(x.node.op, ops.Activate), True, self.order[x.node]

    def pair(self, group: _Group) -> None:
        """Compute the gate in the same kernel, if it is a bare matmul of the same input."""
        gate = group.inputs["gate"]
        if gate.node and isinstance(gate.node.op, ops.MatMul) and self.uses[gate] == 1:
            x, partner = gate.node.sources
            if x is group.inputs["x"] and _is_quantised(partner) == group.reads_int8:
                self.taken.add(gate.node)
                del group.inputs["gate"]
                group.inputs["partner"] = partner

    def absorb_sum(self, norm: _Group, found: dict[Tensor, _Group | Node]) -> None:
        """Let a row op do the addition before it, if no matmul took that on."""
        total = norm.inputs["x"]
        add = found.get(total)
        if not isinstance(add, _Group) or add.head or add.activation:
            return
        # A gate or a residual might itself depend on the sum.
        if add.inputs.keys() == {"x", "residual"} and not norm.inputs.keys() & {"gate", "residual"}:
            norm.inputs.update(x=add.inputs["x"], addend=add.inputs["residual"])
            norm.sum = total if self.uses[total] > 1 else None
            # The merged node takes the sum's turn, so that it precedes the sum's other readers.
            found[total] = found.pop(norm.result)


def _build(groups: list[_Group | Node], graph: Graph) -> Graph:
    wanted_as_int8, wanted_as_float = set[Tensor](), set(graph.outputs)
    for group in groups:
        if isinstance(group, Node):
            wanted_as_float.update(group.sources)
            continue
        for role, x in group.inputs.items():
            (wanted_as_int8 if role == "x" and group.reads_int8 else wanted_as_float).add(x)

    floats, int8s = Copies(), dict[Tensor, Tensor]()

    def as_int8(x: Tensor) -> Tensor:
        if x not in int8s:
            int8s[x] = _int8_like(x)
            Node(Fused(None, None, ("x",), ("int8",)), (floats[x],), (int8s[x],))
        return int8s[x]

    for group in groups:
        if isinstance(group, Node):
            floats.repeat(group)
            continue
        x, result = group.inputs.pop("x"), group.result
        inputs = {"x": as_int8(x) if group.reads_int8 else floats[x]}
        inputs.update((role, floats[source]) for role, source in group.inputs.items())
        outputs = {}
        if group.sum:
            outputs["sum"] = floats[group.sum] = replace(group.sum)
        # Attention writes one head at a time, so its int8 groups must not span two heads.
        if result in wanted_as_int8 and inputs.get("value", result).width % INT8.weights == 0:
            outputs["int8"] = int8s[result] = _int8_like(result)
        if result in wanted_as_float or "int8" not in outputs:
            floats[result] = replace(result)
            outputs["result"] = floats[result]
        order = tuple(role for role in ("sum", "result", "int8") if role in outputs)
        op = Fused(group.head, group.activation, tuple(inputs), order)
        Node(op, tuple(inputs.values()), tuple(outputs[role] for role in order))
    return Graph(floats[x] for x in graph.outputs)


def _int8_like(x: Tensor) -> Tensor:
    return Tensor(x.shape, INT8, x.name, x.rows)


def _is_quantised(weight: Tensor) -> bool:
    return isinstance(weight.type, BlockFormat)
