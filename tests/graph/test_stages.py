import numpy as np
import pytest

from prism.architectures import build_decoder
from prism.backends.interface import Span
from prism.backends.reference import ReferenceProgram
from prism.gguf import read_gguf
from prism.graph import ops
from prism.graph.rewrite import keep_every_row
from prism.graph.stages import cut, split
from tests.architectures import hybrids
from tests.architectures.dense import dense_model
from tests.tiny import tiny_model, write_model

TOKENS = np.arange(5, 25)
MODELS = {
    "llama": tiny_model,
    "experts and recurrences": lambda: hybrids.qwen35(experts=5),
    "shared keys": lambda: dense_model("gemma4, shared keys"),
}


def run(graph, inputs):
    program = ReferenceProgram(graph)
    span = Span(0, len(TOKENS), [program.new_page()], [program.new_page()], program.new_page())
    return program.run([span], inputs)


def products(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.MatMul | ops.ExpertMatMul)]


@pytest.fixture(params=MODELS)
def decoder(request, tmp_path):
    return build_decoder(read_gguf(write_model(tmp_path / "m.gguf", *MODELS[request.param]())))


def test_stages_give_the_logits_of_the_whole_and_multiply_by_each_weight_once(decoder):
    graph, values, multiplied = keep_every_row(decoder.graph), {decoder.tokens: TOKENS}, []
    stops = [[node.sources[0], *node.sources[2:3]] for node in products(graph)] + [graph.outputs]
    for stop, (stage, kept) in zip(stops, split(graph, stops), strict=True):
        results = run(stage.graph, {leaf: values[x] for leaf, x in stage.inputs.items()})
        values = values | dict(zip(stage.outputs, results, strict=True))
        values = {x: values[x] for x in kept}
        assert all(x.root in values for x in stop) and len(values) < 12
        multiplied += [node.sources[1] for node in products(stage.graph)]

    rows = np.arange(len(TOKENS))
    (expected,) = run(decoder.graph, {decoder.tokens: TOKENS, decoder.output_rows: rows})
    np.testing.assert_array_equal(values[graph.outputs[0].root], expected)
    assert sorted(map(id, multiplied)) == sorted(id(node.sources[1]) for node in products(graph))


def test_a_layer_runs_from_a_given_hidden_state(tmp_path):
    decoder = build_decoder(read_gguf(write_model(tmp_path / "m.gguf", *tiny_model(layers=3))))
    downs = [node for node in products(decoder.graph) if "ffn_down" in node.sources[1].name]
    first, second, _ = (
        node.results[0]
        for node in decoder.graph.nodes
        if any(down.results[0] in node.sources for down in downs)
    )
    before, after = run(cut([first, second], []).graph, {decoder.tokens: TOKENS})

    stage = cut([second], [first])
    assert {x.name[:6] for x in stage.graph.leaves if x.data is not None} == {"blk.1."}
    (leaf,) = stage.inputs
    np.testing.assert_array_equal(run(stage.graph, {leaf: before})[0], after)
