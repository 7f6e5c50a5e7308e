"""The allocator's rules and errors, one at a time. Numbers are bytes, and the alignment is 8."""

import pytest

from prism.graph import Allocator, BufferType, Context, Graph, GraphError, Node, Tensor
from prism.graph.tensor import I32, View
from tests.graph.plan_checks import at, reserve, sizes
from tests.graph.toy_ops import Toy, add, apply, concat, inputs, mean, pad, scale, view, weight


class TestLifetimes:
    def test_all_leaves_are_placed_before_any_node(self):
        a, b = inputs(8, 8)
        padded = pad(a, 8)
        assert at(reserve(concat(padded, b)), a, b, padded) == "0:0 0:8 0:16"

    def test_an_input_is_freed_only_after_its_last_reader_is_placed(self):
        [a] = inputs(8)
        first = pad(a, 8)
        second = pad(first, 8)
        assert at(reserve(second), a, first, second) == "0:0 0:8 0:0"

    def test_a_source_read_twice_is_freed_once(self):
        [a] = inputs(8)
        out = mean(concat(a, a))
        assert at(reserve(out), out) == "0:0"

    def test_an_output_is_never_freed(self):
        [a] = inputs(8)
        out = mean(mean(a))
        assert at(reserve(out, a), a, out) == "0:0 0:16"

    def test_a_view_as_output_protects_its_root(self):
        [a] = inputs(8)
        out = mean(scale(a))
        assert at(reserve(view(a, 4), out), a, out) == "0:0 0:16"

    def test_a_root_lives_as_long_as_a_view_of_a_view_of_it(self):
        [a] = inputs(16)
        inner = view(view(a, 12, offset=4), 4, offset=8)
        busy = mean(mean(a))
        out = mean(concat(busy, inner))
        assert at(reserve(out), inner, busy, out) == "0:12 0:24 0:0"

    def test_a_result_that_nothing_reads_is_never_freed(self):
        [a] = inputs(8)
        wanted, unread = apply(Toy(), [a], 8, 8)
        out = pad(wanted, 16)
        assert at(reserve(out), unread, out) == "0:16 0:24"

    def test_without_reuse_every_root_has_its_own_bytes(self):
        [a] = inputs(8)
        out = mean(mean(scale(a)))
        assert sizes(reserve(out)) == [16]
        assert sizes(reserve(out, reuse=False)) == [32]

    def test_weights_and_their_views_get_no_place(self):
        w = weight(16)
        out = add(scale(w), view(w, 16))
        plan = reserve(out)
        assert sizes(plan) == [16]
        assert {tensor.root for tensor in plan.placements} == {out, out.node.sources[0]}


class TestInPlace:
    def test_the_first_source_that_qualifies_is_taken(self):
        a, b = inputs(8, 8)
        out = add(a, b)
        assert at(reserve(out), out) == "0:0"
        assert at(reserve(out, a), out) == "0:8"
        assert at(reserve(out, a, b), out) == "0:16"

    def test_only_a_slot_that_the_op_declares(self):
        x, residual = inputs(8, 8)
        [out] = apply(Toy(slots=(1,)), [x, residual], 8)
        assert at(reserve(out), x, residual, out) == "0:0 0:8 0:8"

    def test_not_a_source_that_is_read_later(self):
        [a] = inputs(8)
        scaled = scale(a)
        assert at(reserve(concat(scaled, a)), scaled) == "0:8"

    def test_not_a_source_with_a_view_that_is_read_later(self):
        [a] = inputs(8)
        scaled = scale(a)
        assert at(reserve(concat(scaled, view(a, 4))), scaled) == "0:8"

    @pytest.mark.parametrize("slots", [(0,), (1,), (0, 1)], ids=str)
    @pytest.mark.parametrize("views", [0, 1, 2])
    def test_not_a_root_that_the_node_reads_twice(self, slots, views):
        [a] = inputs(8)
        sources = [view(a, 8) if slot < views else a for slot in range(2)]
        [out] = apply(Toy(slots), sources, 8)
        assert at(reserve(out), out) == "0:8"

    @pytest.mark.parametrize(
        "layout",
        [{"shape": (2, 2), "type": I32}, {"shape": (1, 2)}, {"shape": (2, 2), "strides": (4, 8)}],
        ids=["type", "shape", "strides"],
    )
    def test_not_a_source_of_another_layout(self, layout):
        a, out = Tensor((2, 2)), Tensor(**layout)
        Node(Toy(slots=(0,)), (a,), (out,))
        assert at(reserve(out), out) == "0:16"

    def test_through_a_view_and_the_aligned_excess_is_freed(self):
        [a] = inputs(32)
        scaled = scale(view(a, 12))
        out = pad(scaled, 16)
        plan = reserve(out)
        assert sizes(plan) == [32]
        assert at(plan, scaled, out) == "0:0 0:16"

    def test_not_through_a_view_with_an_offset(self):
        [a] = inputs(16)
        out = scale(view(a, 8, offset=8))
        assert at(reserve(out), out) == "0:16"

    def test_not_through_a_view_whose_root_is_read_later(self):
        [a] = inputs(16)
        scaled = scale(view(a, 8))
        assert at(reserve(concat(scaled, a)), scaled) == "0:16"

    def test_the_result_keeps_the_type_and_alignment_of_the_root(self):
        [a] = inputs(32)
        scaled = scale(view(a, 4))
        out = mean(scaled)
        allocator = Allocator([BufferType(16), BufferType(4)])
        plan = allocator.reserve(Graph([out]), types={scaled: 1})
        assert plan.buffers == ((0, 32), (1, 0))
        assert at(plan, scaled, out) == "0:0 0:16"

    def test_only_the_first_result(self):
        a, b = inputs(8, 8)
        first, second = apply(Toy(slots=(0, 1)), [a, b], 8, 8)
        assert at(reserve(first, second), first, second) == "0:0 0:16"

    def test_other_results_are_placed_before_the_excess_is_freed(self):
        [a] = inputs(16)
        first, second = apply(Toy(slots=(0,)), [view(a, 8)], 8, 8)
        assert at(reserve(first, second), first, second) == "0:0 0:16"


class TestExternalContexts:
    def test_a_tensor_is_neither_overwritten_nor_freed(self):
        [cache] = inputs(8)
        scaled = scale(cache)
        out = mean(scaled)
        assert at(reserve(out, external=[Context([cache])]), cache, scaled, out) == "0:0 1:0 1:8"

    def test_a_result_stays_in_its_context(self):
        [a] = inputs(8)
        state = scale(a)
        assert at(reserve(state, external=[Context([state])]), state, a) == "0:0 1:0"

    def test_each_context_has_its_own_buffers(self):
        a, b = inputs(8, 16)
        assert sizes(reserve(external=[Context([a]), Context([b])])) == [8, 16, 0]

    def test_a_gap_in_an_earlier_buffer_is_filled(self):
        a, b, c = inputs(8, 16, 8)
        assert at(reserve(external=[Context([a, b, c])], limit=16), a, b, c) == "0:0 1:0 0:8"

    def test_tensors_that_have_memory_are_left_alone(self):
        assert sizes(reserve(external=[Context([weight(8), weight(8), *inputs(8)])])) == [8, 0]


class TestRetainedCapacity:
    @pytest.mark.parametrize(
        ("first", "second", "kept"),
        [
            pytest.param([16, 16], [12, 12], [16, 16], id="a graph that fits changes nothing"),
            pytest.param([16, 16], [12], [16, 16], id="spare chunks stay"),
            pytest.param([16, 16], [16], [16, 16], id="an exact fit is not growth"),
            pytest.param([16, 16], [], [16, 16], id="an unused type keeps its chunks"),
            pytest.param([16, 12], [12, 16], [12, 16], id="growth replaces the whole list"),
            pytest.param([12, 12], [16], [16], id="growth drops spare chunks"),
            pytest.param([16], [12, 12], [12, 12], id="another chunk is growth"),
            pytest.param([16], [16, 0], [16, 0], id="even a chunk of no bytes"),
        ],
    )
    def test_a_second_graph(self, first, second, kept):
        allocator = Allocator([BufferType(4, limit=16)])
        assert sizes(allocator.reserve(Graph(inputs(*first)))) == first
        plan = allocator.reserve(Graph(inputs(*second)))
        assert sizes(plan) == kept
        plan.bind()

    def test_types_grow_separately(self):
        allocator = Allocator([BufferType(8)] * 2)
        a, b = inputs(8, 16)
        allocator.reserve(Graph([a, b]), types={b: 1})
        assert sizes(allocator.reserve(Graph([a, b]), types={a: 1})) == [16, 16]

    def test_external_buffers_are_not_retained(self):
        allocator = Allocator([BufferType(8)])
        allocator.reserve(Graph([]), external=[Context(inputs(8))])
        assert sizes(allocator.reserve(Graph([]))) == [0]

    def test_a_refused_graph_changes_nothing(self):
        allocator = Allocator([BufferType(8)])
        large, stray = inputs(64, 8)
        with pytest.raises(GraphError):
            allocator.reserve(Graph([large]), external=[Context([view(stray, 8)])])
        assert sizes(allocator.reserve(Graph([]))) == [0]


class TestErrors:
    @pytest.mark.parametrize("count", [0, 257])
    def test_too_few_or_too_many_types(self, count):
        with pytest.raises(GraphError, match="1 to 256 buffer types"):
            Allocator([BufferType(8)] * count)

    def test_256_types_are_allowed(self):
        assert sizes(Allocator([BufferType(8)] * 256).reserve(Graph([]))) == [0] * 256

    @pytest.mark.parametrize("type", [-1, 1])
    def test_an_unknown_type(self, type):
        [a] = inputs(8)
        with pytest.raises(GraphError, match=f"buffer type {type} is unknown"):
            reserve(a, types={a: type})
        with pytest.raises(GraphError, match=f"buffer type {type} is unknown"):
            reserve(external=[Context([a], type)])

    def test_a_computed_input(self):
        out = scale(*inputs(8))
        out.is_input = True
        with pytest.raises(GraphError, match="cannot be an input"):
            reserve(out)

    def test_a_tensor_in_two_contexts(self):
        with pytest.raises(GraphError, match="listed twice"):
            reserve(external=[Context(inputs(8))] * 2)

    def test_a_cycle(self):
        a = Tensor((2,))
        Node(Toy(), (scale(a),), (a,))
        with pytest.raises(GraphError, match="read before it is computed"):
            reserve(a)

    def test_cyclic_views(self):
        a = Tensor((2,))
        Node(View(), (view(a, 8),), (a,))
        with pytest.raises(GraphError, match="does not name the root"):
            reserve(a)

    def test_a_view_that_names_another_view_as_its_root(self):
        outer = view(*inputs(8), 8)
        inner = view(outer, 8)
        inner.root = outer
        with pytest.raises(GraphError, match="does not name the root"):
            reserve(inner)

    def test_a_view_with_no_placed_root(self):
        with pytest.raises(GraphError, match="has no place"):
            reserve(external=[Context([view(*inputs(8), 8)])])

    @pytest.mark.parametrize("root", [*inputs(16), weight(16)], ids=["placed", "weight"])
    @pytest.mark.parametrize(("offset", "stride"), [(12, 4), (-4, 4), (0, 16), (0, -4)])
    def test_a_view_that_reaches_outside_its_root(self, root, offset, stride):
        with pytest.raises(GraphError, match="reaches outside"):
            reserve(root.view((2,), offset, [stride]))
