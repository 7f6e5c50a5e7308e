"""The scenarios of ggml's allocator tests, with their exact buffer sizes and placements.

Numbers are bytes, and the alignment is 8 unless stated. `reserve` also checks that the plan is
well formed and that no live tensors overlap.
"""

from functools import reduce

import pytest

from prism.graph import Allocator, BufferType, Context, Graph
from tests.graph.plan_checks import at, check, reserve, sizes
from tests.graph.toy_ops import add, concat, inputs, mean, mul, pad, scale, view


def test_too_many_tensors_for_one_chunk():
    a, b, c = inputs(8, 8, 8)
    out = add(add(b, c), add(mul(a, b), a))
    plan = reserve(out, limit=16)
    assert sizes(plan) == [16, 8]
    assert at(plan, a, out) == "1:0 0:8"


def test_a_tensor_too_large_for_the_rest_of_a_chunk():
    a, b = inputs(16, 8)
    out = concat(a, b)
    plan = reserve(out, limit=32)
    assert sizes(plan) == [24, 24]
    assert at(plan, b, out) == "0:16 1:0"


def test_a_tensor_above_the_limit():
    [a] = inputs(24)
    out = scale(a)
    plan = reserve(out, limit=16)
    assert sizes(plan) == [24]
    assert at(plan, out) == "0:0"


def test_not_enough_chunks():
    terms = inputs(*[8] * 17)
    out = reduce(add, terms)
    plan = reserve(out, limit=8)
    assert sizes(plan) == [8] * 15 + [16]
    assert at(plan, terms[-1], out) == "15:8 0:0"


def test_leftover_space_is_filled():
    [a] = inputs(8)
    out = mean(pad(a, 16))
    plan = reserve(out, limit=16)
    assert sizes(plan) == [8, 16]
    assert at(plan, out) == "0:0"


def test_views_take_no_space():
    a, b = inputs(16, 8)
    transposed = a.view((2, 2)).view((2, 2), strides=(4, 8))
    middle = view(transposed, 8, offset=4)
    out = add(middle, b)
    plan = reserve(out, limit=32)
    assert sizes(plan) == [24]
    assert at(plan, middle, b, out) == "0:4 0:16 0:16"


def test_reuse_and_free():
    a, b, c = inputs(24, 8, 8)
    padded = pad(a, 32)
    scaled = scale(padded)
    out = add(add(b, c), view(add(padded, scaled), 8, offset=8))
    plan = reserve(out, limit=40)
    assert sizes(plan) == [40, 32]
    assert at(plan, padded, scaled, out) == "1:0 0:8 0:0"


@pytest.mark.parametrize(
    ("limit", "chunks", "places"), [(32, [32, 16, 24], "0:8 2:0"), (None, [72], "0:8 0:48")]
)
def test_free_ranges_merge(limit, chunks, places):
    a, b, c = inputs(16, 16, 16)
    padded = pad(add(mean(a), mean(b)), 24)
    out = add(pad(c, 24), padded)
    plan = reserve(out, limit=limit)
    assert sizes(plan) == chunks
    assert at(plan, padded, out) == places


def test_used_memory_is_preferred():
    [a] = inputs(24)
    inner = mean(a)
    out = mean(inner)
    plan = reserve(out, limit=32, alignment=4)
    assert sizes(plan) == [28]
    assert at(plan, inner, out) == "0:24 0:0"


def test_two_buffer_types():
    A, B = 0, 1
    x, a0, a1, b0, b1 = inputs(16, 16, 16, 24, 4)
    external = [Context([a0, a1], A), Context([b0, b1], B)]

    padded = pad(mul(x, a0), 24)
    product = mul(padded, b0)
    average = mean(product)
    shifted = add(average, b1)
    widened = pad(shifted, 16)
    out = scale(add(widened, a1))
    graph = Graph([out])
    assert (len(graph.leaves), len(graph.nodes)) == (5, 8)

    types = dict.fromkeys([product, average, shifted, widened], B)
    plan = Allocator([BufferType(8, limit=32), BufferType(8)]).reserve(graph, types, external)
    check(plan, graph, external)
    assert plan.buffers == ((A, 32), (B, 32), (A, 16), (A, 24), (B, 24))
    # Each works in place, and so stays in the type that it did not ask for.
    assert at(plan, product, out) == "3:0 4:8"


def test_an_unused_type_has_one_empty_buffer():
    [a] = inputs(16)
    graph = Graph([scale(a)])
    plan = Allocator([BufferType(8), BufferType(8)]).reserve(graph)
    check(plan, graph)
    assert plan.buffers == ((0, 16), (1, 0))


def test_a_second_graph_is_planned_afresh():
    allocator = Allocator([BufferType(4, limit=32)])

    a, b = inputs(24, 16)
    graph = Graph([add(view(a, 16), b)])
    plan = allocator.reserve(graph)
    check(plan, graph)
    assert sizes(plan) == [24, 16]
    assert at(plan, *graph.outputs) == "0:0"  # ggml gives 1:0: it never overwrites through a view.

    graph = Graph([add(*inputs(20, 20))])
    plan = allocator.reserve(graph)
    check(plan, graph)
    assert sizes(plan) == [20, 20]


def test_a_chain_shares_one_address_unless_a_link_is_needed_later():
    [a] = inputs(16)
    first = scale(a)
    second = scale(first)
    third = scale(second)
    assert at(reserve(third), first, second, third) == "0:0 0:0 0:0"
    assert at(reserve(third, first), first, second, third) == "0:0 0:16 0:16"


@pytest.mark.parametrize(
    ("tensors", "alignment", "limit", "buffers"),
    [
        pytest.param([8, 8, 8], 8, None, [24], id="three tensors"),
        pytest.param([8, 8], 8, None, [16], id="two tensors"),
        pytest.param([4, 4, 8], 8, None, [24], id="padded"),
        pytest.param([4, 4], 16, None, [32], id="wide alignment"),
        pytest.param([8, 8, 8, 8], 8, 16, [16, 16], id="split"),
        pytest.param([16], 8, 8, [16], id="oversized"),
        pytest.param([], 8, None, [], id="no tensors"),
        pytest.param([0, 0], 8, None, [0], id="empty tensors"),
    ],
)
def test_a_context_alone(tensors, alignment, limit, buffers):
    plan = reserve(external=[Context(inputs(*tensors))], alignment=alignment, limit=limit)
    assert sizes(plan) == [*buffers, 0]  # The last is the empty graph's.


def test_a_context_with_a_view():
    a, b = inputs(16, 8)
    half = view(a, 8)
    plan = reserve(external=[Context([a, half, b])])
    assert sizes(plan) == [24, 0]
    assert at(plan, a, half, b) == "0:0 0:0 0:16"
