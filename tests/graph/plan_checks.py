"""What must hold for every plan. Lifetimes are worked out afresh here, by another method."""

import itertools
import math

from prism.graph import Allocator, BufferType, Graph


def reserve(*outputs, limit=None, alignment=8, **options):
    """Plan the graph of these outputs on a new allocator, and check the plan."""
    graph = Graph(outputs)
    plan = Allocator([BufferType(alignment, limit)]).reserve(graph, **options)
    check(plan, graph, options.get("external", ()))
    return plan


def check(plan, graph, external=()):
    check_no_live_overlap(plan, graph, external)
    check_well_formed(plan, graph, external)


def sizes(plan):
    return [buffer.nbytes for buffer in plan.buffers]


def at(plan, *tensors):
    """The tensors' places, each written buffer:offset."""
    return " ".join("{}:{}".format(*plan.placements[tensor]) for tensor in tensors)


def tensors_of(graph, external=()):
    results = [result for node in graph.nodes for result in node.results]
    return [*graph.leaves, *results, *(x for context in external for x in context.tensors)]


def external_roots(external):
    return {x for context in external for x in context.tensors if x.root is x and x.data is None}


def lifetimes(graph, external=()):
    """For each root that needs a place, the first and the last node at which it is live."""
    born = {x: step for step, node in enumerate(graph.nodes) for x in node.results}
    last_read = {x.root: step for step, node in enumerate(graph.nodes) for x in node.sources}
    outputs = {output.root for output in graph.outputs}
    lives = {
        x: (born.get(x, -1), math.inf if x in outputs else last_read.get(x, math.inf))
        for x in tensors_of(graph)
        if x.root is x and x.data is None
    }
    return lives | dict.fromkeys(external_roots(external), (-1, math.inf))


def is_in_place(plan, lives, root, result):
    """Whether `result` starts where `root` does, and has the right to."""
    node = result.node
    if not node or result is not node.results[0] or lives[root][1] != lives[result][0]:
        return False
    slots = [slot for slot, source in enumerate(node.sources) if source.root is root]
    return len(slots) == 1 and (
        node.op.overwrites(slots[0])
        and node.sources[slots[0]].shape == result.shape
        and at(plan, node.sources[slots[0]]) == at(plan, result) == at(plan, root)
    )


def check_no_live_overlap(plan, graph, external=()):
    lives = lifetimes(graph, external)
    for early, late in itertools.combinations(sorted(lives, key=lives.get), 2):
        a, b = plan.placements[early], plan.placements[late]
        shared = min(a.offset + early.nbytes, b.offset + late.nbytes) - max(a.offset, b.offset)
        if a.buffer == b.buffer and shared > 0 and lives[late][0] <= lives[early][1]:
            assert is_in_place(plan, lives, early, late), f"{late} overlaps {early}"


def graph_buffers(plan, external=()):
    """The numbers of the buffers that follow the external ones."""
    first = max((plan.placements[x].buffer + 1 for x in external_roots(external)), default=0)
    return range(first, len(plan.buffers))


def check_well_formed(plan, graph, external=()):
    """This holds for the plans of a new allocator: retained buffers may be larger."""
    assert set(plan.placements) == {x for x in tensors_of(graph, external) if x.root.data is None}
    largest = dict.fromkeys(range(len(plan.buffers)), 0)
    for tensor, (buffer, offset) in plan.placements.items():
        type, nbytes = plan.buffers[buffer]
        assert 0 <= offset <= nbytes - tensor.nbytes
        assert plan.placements[tensor.root] == (buffer, offset - tensor.offset)
        assert (offset - tensor.offset) % plan.types[type].alignment == 0
        largest[buffer] = max(largest[buffer], plan.types[type].align(tensor.nbytes))

    for index, type in enumerate(plan.types):
        chunks = [n for n in graph_buffers(plan, external) if plan.buffers[n].type == index]
        assert 1 <= len(chunks) <= 16
        for n in chunks[:15]:
            assert plan.buffers[n].nbytes <= max(type.limit or math.inf, largest[n])
