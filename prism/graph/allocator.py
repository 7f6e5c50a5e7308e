"""Turns a graph into a memory plan, by the rules of ggml-alloc. See docs/allocator.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from prism.graph.lifetimes import Lifetimes
from prism.graph.plan import Buffer, Placement, Plan
from prism.graph.space import BufferType, Chunk, Pool, Span
from prism.graph.tensor import Graph, GraphError, Tensor, View

MAX_TYPES = 256


@dataclass(frozen=True)
class Context:
    """Tensors that outlive a run. They get buffers of their own, and nothing takes their place."""

    tensors: Sequence[Tensor]
    type: int = 0


class Allocator:
    """Plans graphs. All it keeps from one to the next is the size of each type's buffers."""

    def __init__(self, types: Iterable[BufferType]) -> None:
        self.types = tuple(types)
        if not 1 <= len(self.types) <= MAX_TYPES:
            raise GraphError(f"give 1 to {MAX_TYPES} buffer types, not {len(self.types)}")
        self._retained = [[0] for _ in self.types]

    def reserve(
        self,
        graph: Graph,
        types: Mapping[Tensor, int] = MappingProxyType({}),
        external: Sequence[Context] = (),
        reuse: bool = True,
    ) -> Plan:
        """Place every tensor that has no memory yet.

        `types` gives the buffer type that a tensor asks for, by default type 0. Without `reuse`,
        nothing is freed or overwritten.
        """
        self._check_types([*types.values(), *(context.type for context in external)])
        _check_nodes(graph)
        views = _checked_views(graph, external)

        packed: dict[Tensor, Span] = {}
        external_pools = [self._pack(context, packed) for context in external]
        pools = [Pool(type) for type in self.types]
        spans = Lifetimes(pools, types, packed).walk(graph, reuse)
        retained = [_retain(old, pool) for old, pool in zip(self._retained, pools, strict=True)]

        buffers: list[Buffer] = []
        numbers: dict[Chunk, int] = {}

        def add_buffers(type: int, pool: Pool, sizes: Iterable[int]) -> None:
            numbers.update((chunk, n) for n, chunk in enumerate(pool.chunks, len(buffers)))
            buffers.extend(Buffer(type, size) for size in sizes)

        for context, pool in zip(external, external_pools, strict=True):
            add_buffers(context.type, pool, pool.sizes)
        for type, pool in enumerate(pools):
            add_buffers(type, pool, retained[type])

        placements = {}
        for tensor in (*spans, *views):
            if span := spans.get(tensor.root):
                placements[tensor] = Placement(numbers[span.chunk], span.start + tensor.offset)
            elif tensor.root.data is None:
                raise GraphError(f"view {tensor} has no place, since {tensor.root} has none")
        # Last, so that a refused graph leaves the allocator as it was.
        self._retained = retained
        return Plan(self.types, tuple(buffers), placements)

    def _check_types(self, types: Iterable[int]) -> None:
        for type in types:
            if type not in range(len(self.types)):
                raise GraphError(f"buffer type {type} is unknown: there are {len(self.types)}")

    def _pack(self, context: Context, spans: dict[Tensor, Span]) -> Pool:
        pool = Pool(self.types[context.type])
        for tensor in context.tensors:
            if tensor in spans:
                raise GraphError(f"{tensor} is listed twice in the external contexts")
            if tensor.root is tensor and tensor.data is None:
                spans[tensor] = pool.take(tensor.nbytes)
        return pool


def _check_nodes(graph: Graph) -> None:
    for node in graph.nodes:
        for result in node.results:
            if result.is_input:
                raise GraphError(f"{result} is computed, so it cannot be an input")
            if isinstance(node.op, View) and (
                result.root is result or result.root is not node.sources[0].root
            ):
                raise GraphError(f"view {result} does not name the root of its source")


def _checked_views(graph: Graph, external: Sequence[Context]) -> list[Tensor]:
    """Every view in a graph or a context, each known to lie inside its root."""
    groups = [*(node.results for node in graph.nodes), *(context.tensors for context in external)]
    views = [tensor for group in groups for tensor in group if tensor.root is not tensor]
    for view in views:
        if min(view.offset, *view.strides) < 0 or view.offset + view.nbytes > view.root.nbytes:
            raise GraphError(f"view {view} at offset {view.offset} reaches outside {view.root}")
    return views


def _retain(old: list[int], pool: Pool) -> list[int]:
    """The old buffer sizes if the pool fits in them, or else the pool's own."""
    needed = pool.sizes
    # Lengths are compared too, since even a chunk of 0 bytes needs a buffer for tensors to name.
    fits = len(needed) <= len(old) and all(size <= old[n] for n, size in enumerate(needed))
    return old if fits else needed
