from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from prism.backends.interface import PAGE, Span
from prism.graph import GraphError, ops
from tests.backends import harness
from tests.backends.harness import (
    activation,
    assert_cuts_do_not_matter,
    assert_same,
    assert_sequences_do_not_touch,
    check,
    cpu_program,
    error,
    normal,
    reference,
    rows,
    run,
    running,
    span,
)

# Rounding keys and values to halves gives about 1e-7.
INT16_ERROR = 2e-7
# A GPU rounds the queries and the softmax to halves too.
HALVES_ERROR = 3e-7
# A normal vector peaks near 3 deviations. Keys and values each add (3 / 127)**2 / 12.
ERRORS = {16: INT16_ERROR, 8: 1e-4}
Q8_0 = GGMLQuantizationType.Q8_0

VARIANTS = [{}, {"window": 1}, {"window": 100}, {"window": 300, "softcap": 2.0, "sinks": True}]
STORES = [*VARIANTS, {"bits": 8}, {**VARIANTS[-1], "bits": 8}]


def attention(tokens, heads=6, kv_heads=2, key_width=64, value_width=64, sinks=False, **options):
    if harness.on_gpu and options.get("bits") == 8:
        pytest.skip("a GPU refuses 8 bits")
    shapes = [(heads, key_width), (kv_heads, key_width), (kv_heads, value_width)]
    inputs = {
        activation(tokens, *shape): normal(tokens, *shape, seed=seed)
        for seed, shape in enumerate(shapes)
    }
    op = ops.Attention(0, key_width**-0.5, **options)
    return ops.attention(*inputs, op, ops.constant(3 + normal(heads)) if sinks else None), inputs


@pytest.mark.parametrize(
    "shape", [(4, 4, 64, 64), (14, 2, 128, 128), (3, 1, 80, 96), (5, 1, 7, 3), (2, 1, 256, 256)]
)
@pytest.mark.parametrize("bits", ERRORS)
def test_against_the_reference(backend, shape, bits):
    y, inputs = attention(600, *shape, bits=bits)
    check([y], inputs, ERRORS[bits], HALVES_ERROR)


@pytest.mark.parametrize("bits", ERRORS)
def test_parallel_vectors_and_huge_values_do_not_overflow(isa, bits):
    y, inputs = attention(300, bits=bits)
    query, key, value = inputs
    inputs[query][:], inputs[key][:] = 2, -2
    inputs[value][:, :, 1:], inputs[value][:, :, 0] = 0, -1e6
    check([y], inputs, INT16_ERROR)


@pytest.mark.parametrize("outlying", ["keys", "values"])
def test_eight_bits_beat_q8_0_where_a_channel_is_an_outlier(outlying):
    y, inputs = attention(300, bits=8)
    query, key, value = inputs
    inputs[query][:, :, [3, 40]] = 0
    inputs[key if outlying == "keys" else value][:, :, [3, 40]] += 30
    rounded = {x: dequantize(quantize(inputs[x], Q8_0), Q8_0) for x in (key, value)}
    (exact,), (by_blocks,) = reference([y], inputs), reference([y], inputs | rounded)
    check([y], inputs, error(by_blocks, exact) / 3)


def test_eight_bits_halve_the_pages_but_for_the_scales():
    def page_bytes(bits):
        with cpu_program(attention(1, bits=bits)[0]) as program:
            first, second = program.new_page(), program.new_page()
            return abs(first.address - second.address)

    vectors = PAGE * 2 * 2
    assert [page_bytes(16), page_bytes(8)] == [vectors * (128 + 4), vectors * (64 + 4)]


@pytest.mark.parametrize(
    "options", [*VARIANTS[1:], {"softcap": 50.0}, {"sinks": True}, {"causal": False}], ids=str
)
def test_variants(backend, options):
    y, inputs = attention(610, **options)
    check([y], inputs, INT16_ERROR, HALVES_ERROR)


def test_layers_that_share_keys_and_values(backend):
    first, inputs = attention(70)
    _, key, value = inputs
    y = ops.attention(ops.split_heads(first, 6), key, value, first.node.op)
    check([y], inputs, INT16_ERROR, HALVES_ERROR)


def test_layers_cannot_share_a_store_of_other_bits():
    first, (_, key, value) = attention(1, bits=8)
    y = ops.attention(ops.split_heads(first, 6), key, value, replace(first.node.op, bits=16))
    with pytest.raises(GraphError, match="another shape"), cpu_program(y):
        pass


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("options", STORES, ids=str)
def test_the_bits_do_not_depend_on_the_cuts_or_the_threads(backend, threads, options):
    cuts = 1, 2, 60, 1, 1, 190, 1, 1, 3, 88, 9, 153, 1, 5, 33, 11, 139, 1
    assert_cuts_do_not_matter(*attention(700, **options), cuts, threads)


@pytest.mark.parametrize("options", STORES, ids=str)
def test_sequences_in_one_step_do_not_touch_each_other(backend, options):
    ranges = [(600, 601), (0, 5), (255, 258), (64, 65)]
    assert_sequences_do_not_touch(*attention(700, **options), ranges, overshoot=69)


def test_pages_that_the_window_has_passed_are_not_needed(backend):
    y, inputs = attention(600, window=70)
    with running(y) as program:
        pages = []
        (whole,) = run(program, inputs, pages=pages)
        for start, gone in [(516, 6), (517, 7), (580, 7), (581, 8)]:
            last = span(program, start, 600 - start, pages)
            last.window_pages[:gone] = [None] * gone
            (part,) = program.run([last], rows(inputs, (start, 600)))
            assert_same(part, whole[start:])
            last.window_pages[gone] = None
            with pytest.raises(ValueError, match="outside the sequence"):
                program.run([last], rows(inputs, (start, 600)))


@pytest.mark.parametrize(("start", "pages"), [(PAGE, 1), (-1, 1), (2048, 40)])
def test_a_position_outside_the_pages_never_reaches_the_kernel(backend, start, pages):
    y, inputs = attention(1)
    with running(y) as program, pytest.raises(ValueError, match="outside the sequence"):
        program.run([Span(start, 1, [program.new_page()] * pages)], inputs)
