"""Giving a plan its memory."""

from dataclasses import replace

import numpy as np
import pytest

from prism.graph import GraphError, Placement
from tests.graph.plan_checks import reserve
from tests.graph.toy_ops import concat, inputs, scale, view, weight


def test_a_tensor_is_its_bytes_of_an_arena():
    a, b = inputs(8, 12)
    binding = reserve(a, b).bind()
    [arena] = binding.arenas
    arena[:] = range(24)
    assert binding[a].tolist() == [*range(8)]
    assert binding[b].tolist() == [*range(8, 20)]


def test_a_view_follows_its_root_even_if_it_is_made_later():
    a, b = inputs(8, 8)
    binding = reserve(a, b).bind()
    binding[b][:] = 0
    binding[view(b, 4, offset=4)][:] = 1
    assert binding[b].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


def test_a_weight_keeps_its_own_memory():
    w = weight(16)
    binding = reserve(scale(w)).bind()
    assert np.shares_memory(binding[w], w.data)
    assert binding[view(w, 4, offset=8)].tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("alignment", [1, 64, 4096])
def test_arenas_are_aligned(alignment):
    binding = reserve(*inputs(8, 8, 8), limit=8, alignment=alignment).bind()
    assert [arena.ctypes.data % alignment for arena in binding.arenas] == [0, 0, 0]


def test_each_binding_has_new_memory():
    [a] = inputs(8)
    plan = reserve(a)
    assert not np.shares_memory(plan.bind()[a], plan.bind()[a])


def test_the_caller_may_supply_the_memory():
    out = concat(*inputs(16, 8))
    plan = reserve(out, limit=32)
    binding = plan.bind(lambda buffer: np.full(buffer.nbytes + 100, 7, np.uint8))
    assert [arena.size for arena in binding.arenas] == [124, 124]
    assert binding[out].tolist() == [7] * 24


def test_a_tensor_outside_the_plan_is_refused():
    a, stranger = inputs(8, 8)
    with pytest.raises(GraphError, match="not in the plan"):
        reserve(a).bind()[stranger]


@pytest.mark.parametrize("place", [(1, 0), (-1, 0), (0, 4), (0, -8)], ids=str)
def test_a_malformed_placement_is_refused(place):
    [a] = inputs(8)
    with pytest.raises(GraphError, match="outside the plan's buffers"):
        replace(reserve(a), placements={a: Placement(*place)}).bind()


@pytest.mark.parametrize(
    ("arena", "complaint"),
    [
        pytest.param(np.zeros(4, np.uint8), "flat uint8", id="too small"),
        pytest.param(np.zeros(8, np.float32), "flat uint8", id="not bytes"),
        pytest.param(np.zeros((1, 8), np.uint8), "flat uint8", id="two axes"),
        pytest.param(np.zeros(16, np.uint8)[::2], "flat uint8", id="strided"),
        pytest.param(np.zeros(16, np.uint8)[1:], "multiple of 8", id="misaligned"),
    ],
)
def test_an_unfit_arena_is_refused(arena, complaint):
    with pytest.raises(GraphError, match=complaint):
        reserve(*inputs(8)).bind(lambda buffer: arena)


def test_reserving_takes_no_memory_and_a_failed_allocation_is_reported():
    plan = reserve(*inputs(2**62))
    assert plan.nbytes == 2**62
    with pytest.raises(GraphError, match="cannot allocate"):
        plan.bind()
