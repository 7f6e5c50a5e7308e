"""Six invariants, on random graphs with views, weights, fused nodes, types and contexts."""

import hashlib
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prism.graph import Allocator, BufferType, Context, Graph, Tensor
from prism.graph.space import Chunk
from prism.graph.tensor import View
from tests.graph import plan_checks
from tests.graph.toy_ops import Toy, apply, inputs, view, weight

# Few sizes, so that results often match their sources and ranges often fit exactly.
SIZES = [0, 4, 8, 8, 16, 16, 20, 64]
LIMITS = [None, None, 8, 20, 32, 100]


@dataclass
class Case:
    buffer_types: list[BufferType]
    graph: Graph
    types: dict[Tensor, int]
    external: list[Context]

    def reserve(self, allocator=None, reuse=True):
        allocator = allocator or Allocator(self.buffer_types)
        return allocator.reserve(self.graph, self.types, self.external, reuse)


def random_case(random, buffer_types=None):
    buffer_types = buffer_types or [
        BufferType(random.choice([1, 4, 8, 32]), random.choice(LIMITS))
        for _ in range(random.randint(1, 3))
    ]
    tensors = inputs(*random.choices(SIZES, k=random.randint(1, 20)))
    tensors += map(weight, random.choices(SIZES, k=2))
    random.shuffle(tensors)
    for _ in range(random.randint(0, 40)):
        tensors += random_node(random, tensors)

    read = {source for x in tensors if x.node for source in x.node.sources}
    graph = Graph(x for x in tensors if random.random() < (0.05 if x in read else 0.7))
    types = {x: random.randrange(len(buffer_types)) for x in tensors if random.random() < 0.5}
    lasting = [x for x in tensors if x.root is x and random.random() < 0.1]
    external = [Context(lasting[n::2], random.randrange(len(buffer_types))) for n in range(2)]
    return Case(buffer_types, graph, types, external[: random.randint(0, 2)])


def random_node(random, tensors):
    """The results of a new node. It mostly reads recent tensors, as the layers of a model do."""
    sources = [random.choice(random.choice([tensors[-3:], tensors])) for _ in range(3)]
    first = sources[0]
    if random.random() < 0.25:
        size = random.randrange(0, first.nbytes + 1, 4)
        offset = random.choice([0, random.randrange(0, first.nbytes - size + 1, 4)])
        return [view(first, size, offset)]
    op = Toy(tuple(slot for slot in range(3) if random.random() < 0.6))
    sizes = [first.nbytes, *random.choices(SIZES, k=2)][random.random() < 0.3 :]
    return apply(op, sources[: random.randint(1, 3)], *sizes[: random.choice([1, 1, 2, 3])])


randoms = st.randoms(use_true_random=True)
cases = randoms.map(random_case)


def run(case, memory):
    """Run the graph in `memory`, and give the bytes of its outputs and external tensors.

    Each result is a hash of its node's sources, so a wrong byte spreads. The kernel takes every
    liberty it has: it writes over its results before it reads the sources it may not overwrite.
    """

    def fill(tensor, seed):
        memory(tensor)[:] = bytearray(hashlib.shake_128(repr(seed).encode()).digest(tensor.nbytes))

    lasting = [x for context in case.external for x in context.tensors]
    for number, tensor in enumerate([*case.graph.leaves, *lasting]):
        if tensor.data is None:
            fill(tensor, number)
    constants = {x: bytes(memory(x)) for x in [*lasting, *case.graph.leaves] if not x.node}
    for node in case.graph.nodes:
        if not isinstance(node.op, View):
            slots = list(enumerate(node.sources))
            early = [bytes(memory(x)) for slot, x in slots if node.op.overwrites(slot)]
            for result in node.results:
                fill(result, "scratch")
            late = [bytes(memory(x)) for slot, x in slots if not node.op.overwrites(slot)]
            for number, result in enumerate(node.results):
                fill(result, (number, early, late))
    for tensor, before in constants.items():
        if tensor in lasting or tensor.data is not None:
            assert bytes(memory(tensor)) == before
    return [bytes(memory(x)) for x in [*case.graph.outputs, *lasting]]


@given(cases)
def test_live_tensors_never_overlap(case):
    plan_checks.check_no_live_overlap(case.reserve(), case.graph, case.external)


@given(cases, st.booleans())
def test_results_are_those_of_a_run_with_a_private_buffer_for_each_root(case, reuse):
    roots = [x for x in plan_checks.tensors_of(case.graph, case.external) if x.root is x]
    private = {x: np.zeros(x.nbytes, np.uint8) if x.data is None else x.data.copy() for x in roots}
    expected = run(case, lambda x: private[x.root][x.offset : x.offset + x.nbytes])

    binding = case.reserve(reuse=reuse).bind()
    for arena in binding.arenas:
        arena[:] = np.random.default_rng(0).integers(256, size=arena.size)
    assert run(case, binding.__getitem__) == expected


@given(cases, st.booleans())
def test_plans_are_well_formed(case, reuse):
    plan_checks.check_well_formed(case.reserve(reuse=reuse), case.graph, case.external)


class AuditedChunk(Chunk):
    """Keeps its own account of the taken bytes, and checks it after every step."""

    def __init__(self, type, capacity):
        super().__init__(type, capacity)
        self.capacity, self.taken = capacity, set()

    def take(self, index, size):
        span = super().take(index, size)
        assert self.taken.isdisjoint(range(span.start, span.end))
        self.taken.update(range(span.start, span.end))
        self.audit()
        return span

    def release(self, start, end):
        assert self.taken.issuperset(range(start, end))
        super().release(start, end)
        self.taken.difference_update(range(start, end))
        self.audit()

    def audit(self):
        edges = [edge for free_range in self.free for edge in free_range]
        assert edges == sorted(set(edges)), "free ranges must be sorted, and never touch"
        gaps = zip([0, *edges[1::2]], [*edges[::2], self.capacity], strict=True)
        assert {byte for gap in gaps for byte in range(*gap)} == self.taken


@given(cases)
def test_space_is_conserved(case):
    chunks = []

    def open_chunk(type, capacity):
        chunks.append(AuditedChunk(type, capacity))
        return chunks[-1]

    with patch("prism.graph.space.Chunk", open_chunk):
        plan = case.reserve()
    assert sum(chunk.size for chunk in chunks) == plan.nbytes
    for chunk in chunks:
        for byte in list(chunk.taken):
            Chunk.release(chunk, byte, byte + 1)
        assert chunk.free == [(0, chunk.capacity)]


def aligned_size(plan, root):
    return plan.types[plan.buffers[plan.placements[root].buffer].type].align(root.nbytes)


@given(cases)
def test_the_size_lies_between_the_live_peak_and_the_sum_of_all_roots(case):
    def total(plan):
        return sum(plan.buffers[n].nbytes for n in plan_checks.graph_buffers(plan, case.external))

    plan, wasteful = case.reserve(), case.reserve(reuse=False)
    lives = plan_checks.lifetimes(case.graph, case.external)
    roots = lives.keys() - plan_checks.external_roots(case.external)
    for step in range(-1, len(case.graph.nodes)):
        live = [x for x in roots if lives[x][0] <= step <= lives[x][1]]
        in_place = [
            x for x in live if any(plan_checks.is_in_place(plan, lives, y, x) for y in live)
        ]
        assert total(plan) >= sum(x.nbytes for x in live if x not in in_place)
    assert total(plan) <= sum(aligned_size(plan, x) for x in roots)
    assert total(wasteful) == sum(aligned_size(wasteful, x) for x in roots)


def chunk_sizes(plan, case):
    """The sizes of the graph's buffers, by (type, chunk)."""
    buffers = [plan.buffers[n] for n in plan_checks.graph_buffers(plan, case.external)]
    types = [buffer.type for buffer in buffers]
    return {(type, n - types.index(type)): nbytes for n, (type, nbytes) in enumerate(buffers)}


def addresses(plan, case):
    """Each tensor's chunk and offset, in terms that spare chunks of other types do not shift."""
    numbers = plan_checks.graph_buffers(plan, case.external)
    chunks = dict(zip(numbers, chunk_sizes(plan, case), strict=True))
    return {x: (chunks.get(n, n), offset) for x, (n, offset) in plan.placements.items()}


@given(randoms)
def test_an_allocator_remembers_nothing_but_capacity(random):
    earlier = random_case(random)
    case = random_case(random, earlier.buffer_types)
    allocator = Allocator(case.buffer_types)
    retained = chunk_sizes(earlier.reserve(allocator), earlier)
    plan, fresh = case.reserve(allocator), case.reserve()

    assert addresses(plan, case) == addresses(fresh, case)
    assert case.reserve(allocator) == plan
    needed = chunk_sizes(fresh, case)
    outgrown = {chunk[0] for chunk, size in needed.items() if size > retained.get(chunk, -1)}
    kept = {chunk: size for chunk, size in retained.items() if chunk[0] not in outgrown}
    grown = {chunk: size for chunk, size in needed.items() if chunk[0] in outgrown}
    assert chunk_sizes(plan, case) == kept | grown
