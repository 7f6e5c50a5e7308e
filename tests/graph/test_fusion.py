import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prism.architectures import build_decoder
from prism.gguf import read_gguf
from prism.graph import Graph, GraphError, ops
from prism.graph.fusion import Fused, fuse
from prism.graph.ops import Activation, Norm
from prism.graph.tensor import Rows, View
from tests.backends.harness import activation, check, normal, weight
from tests.tiny import tiny_model, write_model


def describe(graph):
    """A line for each node that does some work."""
    lines = []
    for node in fuse(graph).nodes:
        op = node.op
        if isinstance(op, Fused):
            head = type(op.head).__name__ if op.head else "-"
            lines.append(f"{head} {' '.join(op.inputs)} > {' '.join(op.outputs)}")
        elif not isinstance(op, View):
            lines.append(type(op).__name__)
    return lines


def test_a_whole_model(tmp_path):
    file = read_gguf(write_model(tmp_path / "m.gguf", *tiny_model(type="Q8_0", heads=2)))
    graph = build_decoder(file).graph
    attention = ["Normalise x scale > int8", *["MatMul x weight > result"] * 3, "Rope", "Rope"]
    rest = [
        "MatMul x residual weight > result",
        "Normalise x scale > int8",
        "MatMul x partner weight > int8",
        "MatMul x residual weight > result",
    ]
    first = ["Lookup", *attention, "Attention x key value > int8", *rest]
    # The last layer picks the rows that need logits as soon as attention has seen them all.
    last = ["Select", *attention, "Attention x key value > result", "Select", "- x > int8", *rest]
    head = ["Normalise x scale > int8", "MatMul x weight > result"]
    assert sorted(describe(graph)) == sorted(first + last + head)
    assert [node.results[0].rows for node in fuse(graph).nodes[-8:]] == [Rows.OUTPUTS] * 8


@pytest.mark.parametrize("kind", Norm)
def test_the_row_op_takes_a_residual_a_weight_and_a_bias(kind):
    total = ops.add(activation(2, 8), activation(2, 8))
    y = ops.multiply(ops.normalise(total, kind), ops.constant(normal(8)))
    y = ops.add(y, ops.constant(normal(8)))
    assert describe(Graph([y])) == ["Normalise x addend bias scale > result"]
    assert describe(Graph([y, total])) == ["Normalise x addend bias scale > sum result"]


def test_a_matmul_takes_its_whole_epilogue_but_nothing_that_others_read():
    product = ops.matmul(activation(2, 8), weight("F32", 4, 8))
    biased = ops.add(product, ops.constant(normal(4)))
    gated = ops.multiply(activation(2, 4), ops.activate(biased, Activation.GELU))
    y = ops.add(activation(2, 4), gated)
    assert describe(Graph([y])) == ["MatMul x bias gate residual weight > result"]
    assert describe(Graph([y, biased])) == [
        "MatMul x bias weight > result",
        "- x gate residual > result",
    ]


STEPS = {
    "add": ops.add,
    "multiply": ops.multiply,
    "bias": lambda x, _: ops.add(x, ops.constant(normal(32))),
    "scale": lambda x, _: ops.multiply(x, ops.constant(normal(32, seed=1))),
    "silu": lambda x, _: ops.activate(x, Activation.SILU),
    "norm": lambda x, _: ops.normalise(x, Norm.RMS, 0.1),
    "softmax": lambda x, _: ops.normalise(x, Norm.SOFTMAX),
    "hadamard": lambda x, _: ops.hadamard(x, 8),
    "matmul": lambda x, _: ops.matmul(x, weight("F32", 32, 32)),
}
back = st.integers(1, 4)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), back, back), min_size=1, max_size=12),
    st.sets(back, max_size=2),
    st.booleans(),
)
def test_fused_and_planned_graphs_give_the_results_of_plain_ones(steps, also_wanted, selects):
    inputs = {activation(5, 32): normal(5, 32, seed=seed) for seed in range(4)}
    tensors = list(inputs)
    for name, first, second in steps:
        tensors.append(STEPS[name](tensors[-first], tensors[-second]))
    outputs = [tensors[-1], *(tensors[-1 - index] for index in also_wanted)]
    used = Graph(outputs).leaves
    inputs = {x: values for x, values in inputs.items() if x in used}
    if selects:
        rows = ops.indices("rows", 2, Rows.OUTPUTS)
        outputs[0], inputs[rows] = ops.select(rows, outputs[0]), np.array([4, 1])
    check(outputs, inputs, limit=1e-9)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.matmul(activation(2, 8), weight("F32", 4, 9)),
        lambda: ops.matmul(activation(2, 8), activation(4, 8)),
        lambda: ops.add(activation(2, 8), activation(3, 8)),
        lambda: ops.multiply(activation(2, 3, 8), ops.constant(normal(2, 8))),
        lambda: ops.rope(activation(2, 1, 2), ops.Rope((1.0, 0.5), True)),
        lambda: ops.hadamard(activation(2, 12), 8),
        lambda: ops.attention(*(activation(2, n, 8) for n in (3, 2, 2)), ops.Attention(0, 1)),
    ],
)
def test_operands_that_do_not_fit_are_refused(build):
    with pytest.raises(GraphError, match="do not fit"):
        build()
