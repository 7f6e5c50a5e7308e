import numpy as np
import pytest

from prism.graph import ops
from tests.backends.harness import (
    activation,
    assert_cuts_do_not_matter,
    assert_sequences_do_not_touch,
    check,
    normal,
    run,
    running,
)

TOKENS = 40


def convolution(channels, taps):
    x = activation(TOKENS, channels)
    y = ops.add(
        ops.convolve(x, ops.constant(normal(taps, channels))), ops.constant(normal(channels))
    )
    return ops.activate(y, ops.Activation.SILU), {x: normal(TOKENS, channels, seed=1)}


def recurrence(key_width, value_width, delta, tiled):
    values = [
        normal(TOKENS, 2, key_width),
        normal(TOKENS, 2, key_width, seed=1) / key_width**0.5,
        normal(TOKENS, 6, value_width, seed=2),
        -np.abs(normal(TOKENS, 6, seed=3)) / 4,
        np.abs(normal(TOKENS, 6, seed=4)) / 3,
    ]
    inputs = {activation(*x.shape): x for x in values}
    return ops.recur(*inputs, ops.Recur(delta, tiled)), inputs


CASES = {
    "conv": lambda: convolution(600, 4),
    "narrow conv": lambda: convolution(5, 2),
    "delta": lambda: recurrence(128, 128, delta=True, tiled=True),
    "odd delta": lambda: recurrence(7, 70, delta=True, tiled=False),
    "plain": lambda: recurrence(16, 24, delta=False, tiled=False),
}


@pytest.mark.parametrize("case", CASES)
def test_against_the_reference_and_however_it_is_cut(backend, case):
    y, inputs = CASES[case]()
    check([y], inputs)
    assert_cuts_do_not_matter(y, inputs, (1, 1, 2, 17, 1, 3, 15), threads=3)
    assert_sequences_do_not_touch(y, inputs, [(20, 21), (0, 5), (1, 9)])


@pytest.mark.parametrize("case", CASES)
def test_a_used_page_starts_afresh_at_position_0(backend, case):
    y, inputs = CASES[case]()
    with running(y) as program:
        pages = []
        np.testing.assert_array_equal(
            run(program, inputs, 0, pages), run(program, inputs, 0, pages)
        )


def test_a_convolution_by_hand(backend):
    x = activation(3, 1)
    (y,) = check([ops.convolve(x, ops.constant([[100], [10], [1]]))], {x: np.c_[[1.0, 2, 3]]})
    assert y.ravel().tolist() == [1, 12, 123]
