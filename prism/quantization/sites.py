"""Finds what a quantiser needs to know about the products in a graph."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prism.graph import Graph, Node, Tensor, ops
from prism.graph.tensor import View


@dataclass(frozen=True)
class Source:
    """The weights whose rows make an input's channels, each of which can be scaled through them."""

    weight: Tensor
    """A matrix, or a norm's gain."""
    bias: Tensor | None
    rows: NDArray[np.intp]
    """The row behind each channel. Heads that share values share rows."""


@dataclass
class Site:
    """An input, and the weights that multiply it."""

    x: Tensor
    choices: Tensor | None
    """The experts of each token, if the weights are experts'."""
    weights: list[Tensor]
    residual: Tensor | None = None
    """What the product is added to, if there is just one."""
    source: Source | None = None
    is_tied: bool = False
    """Whether the weight is also looked up."""
    makes_logits: bool = False
    """Whether the product is the model's result, so that only a softmax follows."""

    @property
    def stop(self) -> list[Tensor]:
        return [self.x, self.choices] if self.choices else [self.x]


def find_sites(graph: Graph, names: Collection[str], scalable: Collection[str] = ()) -> list[Site]:
    """For the weights with these names. Each site depends only on the weights of earlier ones.

    A source is given only if all its tensors are `scalable`.
    """
    products = defaultdict[tuple[Tensor, ...], list[Node]](list)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul | ops.ExpertMatMul) and node.sources[1].name in names:
            products[node.sources[0], *node.sources[2:3]].append(node)
    uses, sites = _Uses(graph), []
    for (x, *choices), nodes in products.items():
        sites.append(site := Site(x, next(iter(choices), None), [n.sources[1] for n in nodes]))
        if choices:
            continue
        if len(nodes) == 1:
            site.residual = uses.residual(nodes[0].results[0])
            site.is_tied = any(isinstance(n.op, ops.Lookup) for n in uses[site.weights[0]])
            site.makes_logits = nodes[0].results[0] in graph.outputs
        source = uses.source(x) if len(uses[x]) == len(nodes) else None
        if source and all(t.name in scalable for t in (source.weight, source.bias) if t):
            site.source = source
    return sites


class _Uses(defaultdict[Tensor, list[Node]]):
    """The nodes that read each tensor."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(list)
        self._outputs = graph.outputs
        for node in graph.nodes:
            for x in node.sources:
                self[x].append(node)

    def residual(self, product: Tensor) -> Tensor | None:
        match self[product]:
            case [Node(ops.Add(), (a, b), (total,))]:
                other = b if a is product else a
                return other if other.data is None else self.residual(total)
        return None

    def source(self, x: Tensor, bias: Tensor | None = None) -> Source | None:
        """Walks back through ops that are linear in each channel, and that nothing else reads."""
        if x in self._outputs:
            return None
        match x.node:
            case Node(ops.MatMul(), (_, weight)):
                return Source(weight, bias, np.arange(x.width))
            case Node(ops.Multiply(), (_, gain)) if gain.shape == x.shape[1:]:
                return Source(gain, bias, np.arange(x.width))
            case Node(ops.Add(), (inner, added)) if added.data is not None and not bias:
                return self._through(inner, added)
            case Node(ops.Multiply(), (a, b)) if b.data is None and not bias:
                return self._through(b) or self._through(a)
            case Node(ops.Attention(), (query, _, Tensor(node=Node(View(), (flat,))) as value, *_)):
                if not bias and len(self[value]) == 1 and (source := self._through(flat)):
                    group = query.shape[1] // value.shape[1]
                    rows = source.rows.reshape(value.shape[1:]).repeat(group, axis=0)
                    return Source(source.weight, source.bias, rows.ravel())
        return None

    def _through(self, x: Tensor, bias: Tensor | None = None) -> Source | None:
        return self.source(x, bias) if len(self[x]) == 1 else None
