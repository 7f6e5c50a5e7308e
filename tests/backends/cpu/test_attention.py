import numpy as np
import pytest

from prism.backends.interface import PAGE, Span
from prism.graph import ops
from tests.backends.harness import activation, check, cpu_program, normal, run

# Rounding keys and values to halves gives about 1e-7.
INT16_ERROR = 2e-7


def attention(tokens, heads=6, kv_heads=2, key_width=64, value_width=64):
    shapes = [(heads, key_width), (kv_heads, key_width), (kv_heads, value_width)]
    inputs = {
        activation(tokens, *shape): normal(tokens, *shape, seed=seed)
        for seed, shape in enumerate(shapes)
    }
    return ops.attention(*inputs, ops.Attention(0, key_width**-0.5)), inputs


def rows(inputs, *ranges):
    return {x: np.concatenate([values[a:b] for a, b in ranges]) for x, values in inputs.items()}


@pytest.mark.parametrize(
    "shape", [(4, 4, 64, 64), (14, 2, 128, 128), (3, 1, 80, 96), (5, 1, 7, 3), (2, 1, 256, 256)]
)
def test_against_the_reference(isa, shape):
    y, inputs = attention(600, *shape)
    check([y], inputs, INT16_ERROR)


def test_parallel_vectors_and_huge_values_do_not_overflow(isa):
    y, inputs = attention(300)
    query, key, value = inputs
    inputs[query][:], inputs[key][:] = 2, -2
    inputs[value][:, :, 1:], inputs[value][:, :, 0] = 0, -1e6
    check([y], inputs, INT16_ERROR)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_bits_do_not_depend_on_the_cuts_or_the_threads(isa, threads):
    y, inputs = attention(700)
    with cpu_program(y, threads=1) as program:
        (whole,) = run(program, inputs)
    with cpu_program(y, threads=threads) as program:
        pages, start = [], 0
        for count in (1, 2, 60, 1, 1, 190, 1, 1, 3, 250, 1, 5, 33, 150, 1):
            (part,) = run(program, rows(inputs, (start, start + count)), start, pages)
            np.testing.assert_array_equal(part, whole[start : start + count])
            start += count


def test_sequences_in_one_step_do_not_touch_each_other(isa):
    y, inputs = attention(700)
    with cpu_program(y) as program:
        (whole,) = run(program, inputs)
        ranges, spans = [(600, 601), (0, 5), (255, 258), (64, 65)], []
        for start, end in ranges:
            # Other keys lie beyond the span's start, as they do after stepping back.
            pages = []
            run(program, rows(inputs, (0, start), (1, 70)), pages=pages)
            spans.append(Span(start, end - start, pages))
        (mixed,) = program.run(spans, rows(inputs, *ranges))
        np.testing.assert_array_equal(mixed, np.concatenate([whole[a:b] for a, b in ranges]))


@pytest.mark.parametrize(("start", "pages"), [(PAGE, 1), (-1, 1), (2048, 40)])
def test_a_position_outside_the_pages_never_reaches_the_kernel(start, pages):
    y, inputs = attention(1)
    with cpu_program(y) as program, pytest.raises(ValueError, match="outside the sequence"):
        program.run([Span(start, 1, [program.new_page()] * pages)], inputs)
