"""Runs small graphs on a backend, with guard bytes around every buffer."""

import sys
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np

from prism.backends.cpu import memory
from prism.backends.cpu.program import CpuProgram
from prism.backends.interface import PAGE, Span, Store
from prism.backends.opening import Hardware, open_program
from prism.backends.reference import ReferenceProgram
from prism.formats import FORMATS
from prism.graph import Graph, Tensor
from prism.progress import silent
from tests.weights import random_weights

GUARD = 4096
GPU_DRIFT = 1e-6
"""How far apart a GPU's results may be for one input, cut in two ways. A CPU's are equal."""

on_gpu = False
"""Set by the `backend` fixture."""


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


def gpu_program(*outputs, context=2048, gpu_layers="all", cpu_moe=False, threads=2, repack=None):
    """The emulator has guards of its own."""
    hardware = Hardware(threads, None, repack, gpu_layers, cpu_moe)
    return closing(open_program(Graph(outputs), context, hardware, lambda rows: None, silent))


def running(*outputs, **options):
    """A program on the test's backend."""
    return (gpu_program if on_gpu else cpu_program)(*outputs, **options)


def assert_same(actual, expected, gpu_limit=GPU_DRIFT):
    if on_gpu:
        assert error(actual, expected) < gpu_limit
    else:
        np.testing.assert_array_equal(actual, expected)


def span(program, start, count, pages):
    """`pages` gets a page of each kind for each `PAGE` positions. One recurrent page is used."""
    while PAGE * len(pages) < start + count:
        pages.append([program.new_page(store) for store in Store])
    full, windowed, recurrent = map(list, zip(*pages, strict=True))
    return Span(start, count, full, windowed, recurrent[0])


def rows(inputs, *ranges):
    return {x: np.concatenate([values[a:b] for a, b in ranges]) for x, values in inputs.items()}


def assert_cuts_do_not_matter(y, inputs, cuts, threads):
    with running(y, threads=1) as program:
        (whole,) = run(program, inputs)
    with running(y, threads=threads) as program:
        pages, start = [], 0
        for count in cuts:
            (part,) = run(program, rows(inputs, (start, start + count)), start, pages)
            assert_same(part, whole[start : start + count])
            start += count


def assert_sequences_do_not_touch(y, inputs, ranges, overshoot=0):
    """With an overshoot, other tokens lie beyond each span's start, as after stepping back."""
    with running(y) as program:
        (whole,) = run(program, inputs)
        spans = []
        for start, end in ranges:
            pages = []
            if start + overshoot:
                run(program, rows(inputs, (0, start), (1, 1 + overshoot)), pages=pages)
            spans.append(span(program, start, end - start, pages))
        (mixed,) = program.run(spans, rows(inputs, *ranges))
        assert_same(mixed, np.concatenate([whole[a:b] for a, b in ranges]))


def run(program, inputs, start=0, pages=None):
    """One step of one sequence."""
    count, pages = len(next(iter(inputs.values()))), [] if pages is None else pages
    return [x.copy() for x in program.run([span(program, start, count, pages)], inputs)]


def reference(outputs, inputs, start=0):
    return run(ReferenceProgram(Graph(outputs)), inputs, start)


def check(outputs, inputs, limit=1e-11, gpu_limit=None, **options):
    """The backend's results, once they have been found close to the reference's."""
    with running(*outputs, **options) as program:
        results = run(program, inputs)
    for actual, expected in zip(results, reference(outputs, inputs), strict=True):
        assert error(actual, expected) < (gpu_limit if on_gpu and gpu_limit else limit)
    return results
