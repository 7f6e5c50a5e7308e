"""The pass that shares a graph between the CPU and a GPU, with a copy at each border."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from prism.graph import ops
from prism.graph.fusion import merge
from prism.graph.rewrite import Copies, select_early
from prism.graph.tensor import Graph, Node, Op, Tensor, View


@dataclass(frozen=True)
class Copy(Op):
    """From one device's memory to the other's. The GPU does it, in either direction."""

    to_gpu: bool


@dataclass(frozen=True)
class TurningAttention(ops.Attention):
    """Attention that first applies the ropes of its queries and keys, which saves two launches."""

    query_rope: ops.Rope | None = None
    key_rope: ops.Rope | None = None


class Stage(NamedTuple):
    """Work for one device. It starts when the stage before it has ended."""

    on_gpu: bool
    nodes: list[Node]


@dataclass(frozen=True)
class Placed:
    graph: Graph
    """Fused, and in the order of its stages. Its inputs and outputs are in the host's memory."""
    stages: list[Stage]
    on_gpu: set[Tensor]
    """The activations that are in the GPU's memory."""

    def nodes_of(self, gpu: bool) -> list[list[Node]]:
        return [stage.nodes for stage in self.stages if stage.on_gpu == gpu]


def count_layers(graph: Graph) -> int:
    return max(map(_layer_of, graph.leaves)) + 1


def place(graph: Graph, gpu_layers: int, cpu_moe: bool = False, int16: bool = False) -> Placed:
    """The GPU gets the last layers and the head. With every layer, it gets the embedding too.

    `int16` is that of `fuse`, for the CPU's share.
    """
    graph, layers = select_early(graph), count_layers(graph)
    chosen = _choose(graph, layers - gpu_layers if gpu_layers < layers else -1, cpu_moe)
    # A GPU gains nothing from long groups, and short ones can come straight from a matmul.
    weights = {x for node in chosen for x in node.sources if x.data is not None}
    return _in_stages(merge(_with_copies(graph, chosen), int16, precise=weights))


def _layer_of(leaf: Tensor) -> int:
    found = re.match(r"blk\.(\d+)\.", leaf.name)
    return int(found[1]) if found else -1


def _choose(graph: Graph, first_layer: int, cpu_moe: bool) -> set[Node]:
    """A node belongs to the latest layer whose weights have reached it."""
    layers = {x: _layer_of(x) for x in graph.leaves}
    routed: set[Tensor] = set()
    chosen = set()
    for node in graph.nodes:
        (result,) = node.results
        layers[result] = max(layers[x] for x in node.sources)
        is_expert = isinstance(node.op, ops.Route) or not routed.isdisjoint(node.sources)
        if is_expert and not isinstance(node.op, ops.Mix):
            routed.add(result)
        if layers[result] >= first_layer and not (cpu_moe and is_expert):
            chosen.add(node)
    return chosen


def _with_copies(graph: Graph, chosen: set[Node]) -> Graph:
    copies, crossed = Copies(), dict[Tensor, Tensor]()

    def fetch(x: Tensor, to_gpu: bool) -> Tensor:
        if x.data is not None or (x.node in chosen) == to_gpu:
            return copies[x]
        if x not in crossed:
            crossed[x] = replace(x, is_input=False)
            Node(Copy(to_gpu), (copies[x],), (crossed[x],))
        return crossed[x]

    for node in graph.nodes:
        op, sources = node.op, node.sources
        if node in chosen and isinstance(op, ops.Attention):
            (query, query_rope), (key, key_rope) = map(_before_rope, sources[:2])
            op = TurningAttention(**vars(op), query_rope=query_rope, key_rope=key_rope)
            sources = query, key, *sources[2:]
        copies.repeat(node, [fetch(x, node in chosen) for x in sources])
        repeated = copies[node.results[0]].node
        assert repeated
        repeated.op = op
    return Graph(fetch(x, to_gpu=False) for x in graph.outputs)


def _before_rope(x: Tensor) -> tuple[Tensor, ops.Rope | None]:
    if x.node and isinstance(x.node.op, ops.Rope):
        return x.node.sources[0], x.node.op
    return x, None


def _in_stages(graph: Graph) -> Placed:
    """Each node runs as early as it can. The odd stages are the GPU's."""
    on_gpu: set[Tensor] = set()
    stages: dict[Node | None, int] = {None: 0}
    for node in graph.nodes:
        stays = node.sources[0] in on_gpu
        if node.op.to_gpu if isinstance(node.op, Copy) else stays:
            on_gpu.update(node.results)
        ready = max(stages[x.node] for x in node.sources)
        stages[node] = ready + (ready % 2 != (stays or isinstance(node.op, Copy)))
    graph.nodes.sort(key=stages.__getitem__)
    working = (node for node in graph.nodes if not isinstance(node.op, View))
    runs = groupby(working, key=lambda node: stages[node] % 2 == 1)
    return Placed(graph, [Stage(gpu, list(nodes)) for gpu, nodes in runs], on_gpu)
