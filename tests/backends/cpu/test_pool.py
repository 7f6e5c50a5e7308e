import threading

import numpy as np
import pytest

from prism.backends.interface import Interrupted
from prism.graph import ops
from tests.backends.harness import activation, cpu_program, normal, run, weight


def chain(tokens, length):
    """Each matmul needs all of the one before, and memory is reused, so a lost barrier shows."""
    x = y = activation(tokens, 128)
    w = weight("Q8_0", 128, 128)
    for _ in range(length):
        y = ops.add(y, ops.matmul(ops.normalise(y, ops.Norm.RMS), w))
    return y, {x: normal(tokens, 128)}


def workers():
    return sum(thread.name == "prism-worker" for thread in threading.enumerate())


@pytest.mark.parametrize("threads", [2, 3, 7, 64])
@pytest.mark.parametrize("tokens", [1, 200])
def test_any_number_of_threads_gives_the_same_bits(threads, tokens):
    y, inputs = chain(tokens, 20)
    with cpu_program(y, threads=1) as program:
        (expected,) = run(program, inputs)
    before = workers()
    with cpu_program(y, threads=threads) as program:
        assert workers() == before + threads - 1
        for _ in range(30):
            np.testing.assert_array_equal(run(program, inputs)[0], expected)
    assert workers() == before


def test_idle_workers_go_to_sleep_and_wake_for_the_next_step():
    y, inputs = chain(3, 2)
    with cpu_program(y, threads=3) as program:
        (expected,) = run(program, inputs)
        pool = program._pool
        flags = [(worker.sleeping - worker.shared) // 8 for worker in pool._workers[1:]]
        for _ in range(5):
            assert any(threading.Event().wait(0.01) or pool._cells[flags].all() for _ in range(999))
            np.testing.assert_array_equal(run(program, inputs)[0], expected)


def test_an_interrupted_step_harms_no_later_one():
    y, inputs = chain(200, 200)
    with cpu_program(y) as program:
        (expected,) = run(program, inputs)
        enough = threading.Event()

        def pester():
            while not enough.wait(0.0005):
                program.interrupt()

        thread = threading.Thread(target=pester)
        thread.start()
        try:
            with pytest.raises(Interrupted):
                for _ in range(1000):
                    run(program, inputs)
        finally:
            enough.set()
            thread.join()
        np.testing.assert_array_equal(run(program, inputs)[0], expected)
