"""The pass that merges plain ops into the few that backends run, so that models stay plain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from prism.formats import BF16, F16, F32, BlockFormat, ElementType
from prism.graph import ops
from prism.graph.rewrite import Copies, select_early
from prism.graph.tensor import Graph, Node, Op, Tensor, View

INT8 = ElementType("INT8", 32, 48)
"""What a quantised matmul reads: groups of 32 signed bytes, each with a scale and sums."""
INT8_LONG = ElementType("INT8_LONG", 256, 8 * INT8.size)
"""Eight such groups with equal scales. It is coarser, and saves one operation in ten."""
INT16 = ElementType("INT16", 32, 68)
"""For 16-bit float weights, where integers multiply faster: 32 shorts and their scale."""
_OUTPUTS = {INT8: "int8", INT8_LONG: "int8", INT16: "int16"}


def input_type(weight: ElementType, precise: bool = False) -> ElementType:
    """Long groups go with long blocks, as in llama.cpp, so prism is never the less exact."""
    if not isinstance(weight, BlockFormat):
        return F32
    return INT8_LONG if weight.weights == INT8_LONG.weights and not precise else INT8


Product = ops.MatMul | ops.ExpertMatMul
RowHead = ops.Normalise | ops.Hadamard | ops.Columns
Head = Product | RowHead | ops.Mix | ops.Attention | ops.Convolve | ops.Recur


def _roles(op: Head) -> tuple[str, ...]:
    """Names for the sources of a plain op. A node may lack the last."""
    match op:
        case ops.MatMul():
            return "x", "weight"
        case ops.ExpertMatMul(scaled, biased):
            return "x", "weight", "choices", *["scale"] * scaled, *["bias"] * biased
        case ops.Hadamard():
            return "x", "signs"
        case ops.Mix():
            return "x", "shares"
        case ops.Attention():
            return "x", "key", "value", "sinks"
        case ops.Convolve():
            return "x", "taps"
        case ops.Recur():
            return "x", "key", "value", "decay", "rate"
    return ("x",)


@dataclass(frozen=True)
class Fused(Op):
    """result = activation(head * scale + bias) * gate + residual, where each part is optional.

    `inputs` and `outputs` name the node's sources and results. The head is a plain op, or None to
    pass "x" on. Some heads can do more:

    - With a "partner", a matmul's gate is x times that second weight.
    - `Normalise` may take x + "addend", and give that "sum" as an output. This is the row op.
    - The scale and the bias of an `ExpertMatMul` have a row for each expert.

    The outputs are "result" in float32, or "int8" or "int16" for a matmul, or both.
    """

    head: Head | None
    activation: ops.Activation | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def named(self, node: Node) -> dict[str, Tensor]:
        return dict(zip(self.inputs + self.outputs, node.sources + node.results, strict=True))

    def weights(self, node: Node) -> list[Tensor]:
        named = self.named(node)
        return [named[role] for role in ("weight", "partner") if role in named]

    def overwrites(self, slot: int) -> bool:
        if self.inputs[slot] in ("x", "addend"):
            return self.head is None or isinstance(self.head, ops.InPlace)
        return self.inputs[slot] == "residual" and self.outputs[0] == "result"


@dataclass(eq=False)
class _Group:
    """A fused node to be, in terms of the plain graph's tensors."""

    result: Tensor
    head: Head | None = None
    activation: ops.Activation | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    sum: Tensor | None = None
    input_type: ElementType = F32

    def can_write(self, type: ElementType) -> bool:
        """Whether each piece of the result that one thread makes holds whole groups."""
        if isinstance(self.head, Product):
            return type in (INT8, INT16)
        if isinstance(self.head, ops.Recur):
            return False
        return self.inputs.get("value", self.result).width % type.weights == 0


def fuse(graph: Graph, int16: bool = False) -> Graph:
    """An equivalent graph of `Fused` nodes, views, and the ops that do not fuse.

    With `int16`, that is what F16 and BF16 weights multiply.
    """
    return merge(select_early(graph), int16)


def merge(graph: Graph, int16: bool, precise: Container[Tensor] = ()) -> Graph:
    """`fuse`, with rows selected where they are. Weights in `precise` take only INT8 or F32."""
    fused = _build(_Matcher(graph, int16, precise).groups(), graph)
    # Level by level, independent nodes such as the three projections are neighbours. They can
    # then share one barrier.
    depth: dict[Node | None, int] = {None: 0}
    for node in fused.nodes:
        depth[node] = max(depth[x.node] for x in node.sources) + (not isinstance(node.op, View))
    fused.nodes.sort(key=depth.__getitem__)
    return fused


class _Matcher:
    """Walks back from each result, and peels off the stages of `Fused` from last to first."""

    def __init__(self, graph: Graph, int16: bool, precise: Container[Tensor]) -> None:
        self.int16, self.precise = int16, precise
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

        # Experts have a scale and a bias of their own, so they can take no others.
        shifted = group.inputs.keys() & {"scale", "bias"}
        node = take(
            lambda n: (
                isinstance(n.op, Head) and not (shifted and isinstance(n.op, ops.ExpertMatMul))
            )
        )
        if node is None:
            group.inputs["x"] = x
            return group
        assert isinstance(node.op, Head)
        group.head = node.op
        group.inputs.update(zip(_roles(node.op), node.sources, strict=False))
        if isinstance(node.op, Product):
            group.input_type = self.input_type(node)
            if "gate" in group.inputs:
                self.pair(group)
        return group

    def input_type(self, product: Node) -> ElementType:
        weight, asked = product.sources[1], product.op == ops.MatMul(precise=True)
        if self.int16 and weight.type in (F16, BF16) and weight not in self.precise:
            return F32 if weight.width % INT16.weights else INT16
        return input_type(weight.type, asked or weight in self.precise)

    def promise(self, x: Tensor) -> tuple[bool, bool, bool, int]:
        """Ranks the two sides of a sum or product: the chain goes on through the higher."""
        if x.node is None:
            return False, False, x.data is None, 0
        return self.uses[x] == 1, isinstance(x.node.op, ops.Activate), True, self.order[x.node]

    def pair(self, group: _Group) -> None:
        """Compute the gate in the same kernel, if it is a bare matmul of the same input."""
        gate = group.inputs["gate"]
        if gate.node and isinstance(gate.node.op, Product) and self.uses[gate] == 1:
            x, partner, *rest = gate.node.sources
            shared = [group.inputs[role] for role in ("x", "choices") if role in group.inputs]
            if [x, *rest] == shared and self.input_type(gate.node) == group.input_type:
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
    wanted: defaultdict[Tensor, set[ElementType]] = defaultdict(set)
    for x in graph.outputs:
        wanted[x].add(F32)
    for group in groups:
        if isinstance(group, Node):
            for x in group.sources:
                wanted[x].add(F32)
        else:
            for role, x in group.inputs.items():
                wanted[x].add(group.input_type if role == "x" else F32)

    floats, integers = Copies(), dict[tuple[Tensor, ElementType], Tensor]()

    def typed(x: Tensor, type: ElementType) -> Tensor:
        if type != F32 and (x, type) not in integers:
            integers[x, type] = Tensor(x.shape, type, rows=x.rows)
            Node(Fused(None, None, ("x",), (_OUTPUTS[type],)), (floats[x],), (integers[x, type],))
        return floats[x] if type == F32 else integers[x, type]

    for group in groups:
        if isinstance(group, Node):
            floats.repeat(group)
            continue
        others = sorted((role, x) for role, x in group.inputs.items() if role != "x")
        inputs = {"x": typed(group.inputs["x"], group.input_type)}
        inputs.update((role, floats[x]) for role, x in others)
        result, outputs = group.result, {}
        if group.sum:
            outputs["sum"] = floats[group.sum] = replace(group.sum)
        narrow = next((x for x in _OUTPUTS if x in wanted[result] and group.can_write(x)), None)
        if wanted[result] != {narrow}:
            outputs["result"] = floats[result] = replace(result)
        if narrow:
            integers[result, narrow] = Tensor(result.shape, narrow, rows=result.rows)
            outputs[_OUTPUTS[narrow]] = integers[result, narrow]
        op = Fused(group.head, group.activation, tuple(inputs), tuple(outputs))
        Node(op, tuple(inputs.values()), tuple(outputs.values()))
    return Graph(floats[x] for x in graph.outputs)
