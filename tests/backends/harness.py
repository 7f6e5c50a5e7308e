"""Runs small graphs on the CPU backend, with guard bytes around every buffer."""

import sys
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np

from prism.backends.cpu import memory
from prism.backends.cpu.program import CpuProgram
from prism.backends.interface import PAGE, Span, Store
from prism.backends.reference import ReferenceProgram
from prism.formats import FORMATS
from prism.graph import Graph, Tensor
from tests.weights import random_weights

GUARD = 4096


def activation(*shape):
    return Tensor(shape, is_input=True)


def weight(type, rows, columns, seed=0):
    rng, format = np.random.default_rng(seed), FORMATS[type]
    data = random_weights(format, (rows, columns), rng, columns**-0.5)
    return Tensor((rows, columns), format, data=data)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(actual, expected):
    """The squared error, relative to the squares of the expected values."""
    assert actual.shape == expected.shape
    return np.square(actual - expected, dtype=float).sum() / np.square(expected, dtype=float).sum()


@contextmanager
def cpu_program(*outputs, threads=2, context=2048, **options):
    guards, allocate = [], memory.allocate

    def guarded(nbytes, huge_pages=False):
        whole = allocate(nbytes + 2 * GUARD)
        for guard in (whole[:GUARD], whole[GUARD + nbytes :]):
            guard[:] = 0xA5
            guards.append(guard)
        return whole[GUARD : GUARD + nbytes]

    users = [m for name, m in sys.modules.items() if name.startswith("prism.backends.cpu.")]
    patches = [mock.patch.object(m, "allocate", guarded) for m in users if hasattr(m, "allocate")]
    for patch in patches:
        patch.start()
    try:
        with closing(CpuProgram(Graph(outputs), context, threads, **options)) as program:
            for arena in program.binding.arenas:
                arena[:] = 0xFF  # NaN, so that reading what nothing wrote shows.
            yield program
    finally:
        for patch in patches:
            patch.stop()
    assert all((guard == 0xA5).all() for guard in guards), "a kernel wrote out of bounds"


def span(program, start, count, pages):
    """`pages` gets a page of each kind for each `PAGE` positions. One recurrent page is used."""
    while PAGE * len(pages) < start + count:
        pages.append([program.new_page(store) for store in Store])
    full, windowed, recurrent = map(list, zip(*pages, strict=True))
    return Span(start, count, full, windowed, recurrent[0])


def rows(inputs, *ranges):
    return {x: np.concatenate([values[a:b] for a, b in ranges]) for x, values in inputs.items()}


def assert_cuts_do_not_matter(y, inputs, cuts, threads):
    with cpu_program(y, threads=1) as program:
        (whole,) = run(program, inputs)
    with cpu_program(y, threads=threads) as program:
        pages, start = [], 0
        for count in cuts:
            (part,) = run(program, rows(inputs, (start, start + count)), start, pages)
            np.testing.assert_array_equal(part, whole[start : start + count])
            start += count


def assert_sequences_do_not_touch(y, inputs, ranges, overshoot=0):
    """With an overshoot, other tokens lie beyond each span's start, as after stepping back."""
    with cpu_program(y) as program:
        (whole,) = run(program, inputs)
        spans = []
        for start, end in ranges:
            pages = []
            if start + overshoot:
                run(program, rows(inputs, (0, start), (1, 1 + overshoot)), pages=pages)
            spans.append(span(program, start, end - start, pages))
        (mixed,) = program.run(spans, rows(inputs, *ranges))
        np.testing.assert_array_equal(mixed, np.concatenate([whole[a:b] for a, b in ranges]))


def run(program, inputs, start=0, pages=None):
    """One step of one sequence."""
    count, pages = len(next(iter(inputs.values()))), [] if pages is None else pages
    return [x.copy() for x in program.run([span(program, start, count, pages)], inputs)]


def reference(outputs, inputs, start=0):
    return run(ReferenceProgram(Graph(outputs)), inputs, start)


def check(outputs, inputs, limit=1e-11, **options):
    """The CPU's results, once they have been found close to the reference's."""
    with cpu_program(*outputs, **options) as program:
        results = run(program, inputs)
    for actual, expected in zip(results, reference(outputs, inputs), strict=True):
        assert error(actual, expected) < limit
    return results
