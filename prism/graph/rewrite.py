"""Making a changed copy of a graph, and the passes that choose the rows to compute."""

from collections.abc import Sequence
from dataclasses import replace

from prism.graph import ops
from prism.graph.tensor import Graph, Node, Tensor, View


class Copies(dict[Tensor, Tensor]):
    """Maps the tensors of an old graph to those of a new one. Leaves are shared."""

    def __missing__(self, leaf: Tensor) -> Tensor:
        assert leaf.node is None, "nodes are copied after their sources"
        return leaf

    def repeat(self, node: Node, sources: Sequence[Tensor] = ()) -> None:
        """Apply the node's op again, to copies of its sources unless others are given."""
        sources = sources or [self[source] for source in node.sources]
        count, rows = sources[0].shape[0], sources[0].rows
        results = tuple(replace(x, shape=(count, *x.shape[1:]), rows=rows) for x in node.results)
        if isinstance(node.op, View):
            results = (sources[0].view(results[0].shape, node.op.offset, results[0].strides),)
        else:
            Node(node.op, tuple(sources), results)
        self.update(zip(node.results, results, strict=True))


def keep_every_row(graph: Graph) -> Graph:
    """Leave out each `Select`, so that all results have a row for every token."""
    copies = Copies()
    for node in graph.nodes:
        if isinstance(node.op, ops.Select):
            copies[node.results[0]] = copies[node.sources[1]]
        else:
            copies.repeat(node)
    return Graph(copies[x] for x in graph.outputs)


def select_early(graph: Graph) -> Graph:
    """Move a final `Select` above all work that treats each row alone and that only it needs.

    A prompt wants logits for one token, so this spares most of the last layer.
    """
    selects = [node for node in graph.nodes if isinstance(node.op, ops.Select)]
    if len(selects) != 1:
        return graph
    (select,) = selects
    rows, selected = select.sources

    moved: set[Node] = set()
    whole, narrowed = set(graph.outputs), {selected}
    for node in reversed(graph.nodes):
        if node is select:
            continue
        (result,) = node.results
        if result in narrowed and result not in whole and _treats_rows_alone(node):
            moved.add(node)
        (narrowed if node in moved else whole).update(node.sources)

    copies, picks = Copies(), Copies()

    def narrow(x: Tensor) -> Tensor:
        if x.data is not None or x.node in moved:
            return copies[x]
        if x not in picks:
            picks[x] = ops.select(rows, copies[x])
        return picks[x]

    for node in graph.nodes:
        if node is select:
            copies[node.results[0]] = narrow(selected)
        else:
            copies.repeat(node, [narrow(x) for x in node.sources] if node in moved else ())
    return Graph(copies[x] for x in graph.outputs)


def _treats_rows_alone(node: Node) -> bool:
    return not isinstance(
        node.op, ops.Rope | ops.Attention | ops.Convolve | ops.Recur | ops.Lookup | View
    )
