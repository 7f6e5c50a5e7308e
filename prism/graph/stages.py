"""Cuts a graph into parts that run one after another, so that any tensor inside can be read."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from prism.graph import ops
from prism.graph.rewrite import Copies
from prism.graph.tensor import Graph, Node, Tensor, View


@dataclass(frozen=True)
class Stage:
    """A part of a graph, as a graph of its own. Weights are shared with the whole."""

    graph: Graph
    inputs: dict[Tensor, Tensor]
    """For each input of the part, the tensor of the whole whose values it takes."""
    outputs: tuple[Tensor, ...]
    """The tensors of the whole whose values the part's outputs give."""


def cut(wanted: Sequence[Tensor], given: Collection[Tensor]) -> Stage:
    """The part that computes `wanted`, from those of `given` that it needs."""
    copies = Copies({x: Tensor(x.shape, x.type, x.name, x.rows, is_input=True) for x in given})
    for node in Graph(wanted).nodes:
        if node.results[0] not in given:
            copies.repeat(node)
    graph = Graph(copies[x] for x in wanted)
    originals = {copies[x]: x for x in given}
    inputs = {leaf: originals.get(leaf, leaf) for leaf in graph.leaves if leaf.is_input}
    return Stage(graph, inputs, tuple(wanted))


def split(graph: Graph, stops: Iterable[Sequence[Tensor]]) -> Iterator[tuple[Stage, set[Tensor]]]:
    """For each stop, the stage that reaches its tensors, and all that is worth keeping after it.

    That is the roots of those tensors, and what later stages start from, so no work is repeated.
    """
    kept = {x for x in graph.leaves if x.is_input}
    reached: set[Node] = set()
    for stop in stops:
        new = [node for node in Graph(stop).nodes if node not in reached]
        reached.update(new)
        needed = {_carried(x) for node in graph.nodes if node not in reached for x in node.sources}
        needed.update(x.root for x in stop)
        wanted = [x for node in new for x in node.results if x in needed]
        wanted += [x.root for x in stop if x.root not in kept and x.root not in wanted]
        stage = cut(wanted, [x for x in kept if _carried(x) is x])
        kept = (kept & needed).union(wanted)
        yield stage, kept


def _carried(x: Tensor) -> Tensor:
    """Views are free, and a route also sorts tokens for its experts, so stages repeat both."""
    while x.node and isinstance(x.node.op, View | ops.Route):
        x = x.node.sources[0]
    return x
