"""When each tensor of a graph takes its bytes, and when it gives them up."""

from collections import Counter
from collections.abc import Mapping, Sequence

from prism.graph.space import Pool, Span
from prism.graph.tensor import Graph, GraphError, Node, Tensor


class Lifetimes:
    """One walk through a graph. It takes from the pools and gives back to them as it goes."""

    def __init__(
        self, pools: Sequence[Pool], types: Mapping[Tensor, int], external: Mapping[Tensor, Span]
    ) -> None:
        self._spans = dict(external)
        self._pools = pools
        self._types = types
        self._owned: dict[Tensor, Span] = {}
        """What each root gives back when it dies. Weights and external tensors own nothing."""
        self._uses: Counter[Tensor] = Counter()
        """For each root, the source slots that have yet to read it, directly or through a view."""

    def walk(self, graph: Graph, reuse: bool) -> dict[Tensor, Span]:
        """The place of every root, the external ones included."""
        self._uses.update(source.root for node in graph.nodes for source in node.sources)
        # The caller reads the outputs after the last node: a use that never comes off.
        self._uses.update(output.root for output in graph.outputs)
        for leaf in graph.leaves:
            self._place(leaf)
        for node in graph.nodes:
            for source in node.sources:
                if self._needs_place(source.root):
                    raise GraphError(f"{source} is read before it is computed")
            if reuse:
                self._overwrite_a_source(node)
            for result in node.results:
                self._place(result)
            if reuse:
                self._release_sources(node)
        return self._spans

    def _needs_place(self, tensor: Tensor) -> bool:
        return tensor not in self._spans and tensor.data is None and tensor.root is tensor

    def _place(self, tensor: Tensor) -> None:
        if self._needs_place(tensor):
            pool = self._pools[self._types.get(tensor, 0)]
            self._spans[tensor] = self._owned[tensor] = pool.take(tensor.nbytes)

    def _overwrite_a_source(self, node: Node) -> None:
        """Put the first result on the first source that allows it, if any does."""
        result = node.results[0]
        for slot, source in enumerate(node.sources):
            root = source.root
            if (
                node.op.overwrites(slot)
                and root in self._owned
                and self._uses[root] == 1
                and source.offset == 0
                and _same_layout(source, result)
                and self._needs_place(result)
            ):
                # The root keeps only the excess, and gives that back when it dies at this node.
                span, self._owned[root] = self._owned[root].split(result.nbytes)
                self._spans[result] = self._owned[result] = span
                return

    def _release_sources(self, node: Node) -> None:
        for source in node.sources:
            root = source.root
            self._uses[root] -= 1
            if not self._uses[root] and root in self._owned:
                self._owned.pop(root).release()


def _same_layout(left: Tensor, right: Tensor) -> bool:
    return (left.type, left.shape, left.strides) == (right.type, right.shape, right.strides)
