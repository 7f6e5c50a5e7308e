import asyncio
import threading

import pytest

from prism.backends.interface import Interrupted
from prism.engine.loop import Engine
from prism.engine.results import Completion
from prism.errors import PrismError
from tests.engine.echo import continuation, echo_batch, greedy


@pytest.fixture
def parts():
    batch, program = echo_batch()
    engine = Engine(batch)
    yield engine, batch, program
    engine.close()


def complete(engine, prompt):
    with engine.running([job := greedy(prompt)]):
        return Completion.join(engine.results(job))


def stall(program):
    """Makes the next step last until it is interrupted. The event tells that it has started."""
    started, interrupted = threading.Event(), threading.Event()

    def wait():
        program.during_step = lambda: None
        started.set()
        assert interrupted.wait(30)
        raise Interrupted

    program.during_step, program.interrupt = wait, interrupted.set
    return started, interrupted


def test_ctrl_c_ends_the_step_and_the_next_call_is_like_a_cold_one(parts):
    engine, _, program = parts
    started, interrupted = stall(program)
    with pytest.raises(KeyboardInterrupt), engine.running([greedy(range(90))]):
        started.wait()
        raise KeyboardInterrupt
    assert interrupted.is_set()
    result = complete(engine, range(90))
    assert (result.tokens, result.usage.cached_tokens) == (continuation(range(90), 4), 0)


def test_closing_ends_the_step_and_fails_every_call(parts):
    engine, _, program = parts
    started, interrupted = stall(program)
    with engine.running([running := greedy([1])]):
        started.wait()
        with engine.running([queued := greedy([2])]):
            engine.close()
            assert interrupted.is_set()
            assert program.closed
            for job in (running, queued):
                with pytest.raises(PrismError, match="closed"):
                    next(engine.results(job))
    with pytest.raises(PrismError, match="closed"):
        complete(engine, [1])


def awaited(engine, prompt):
    async def gather():
        with engine.running([job := greedy(prompt)]):
            return Completion.join([piece async for piece in engine.awaited_results(job)])

    return asyncio.ensure_future(gather())


@pytest.mark.parametrize("closes", [False, True])
def test_cancelling_a_task_or_closing_ends_its_step_and_its_wait(parts, closes):
    engine, _, program = parts
    started, interrupted = stall(program)

    async def scenario():
        task = awaited(engine, [1])
        await asyncio.to_thread(started.wait)
        (engine.close if closes else task.cancel)()
        with pytest.raises(PrismError if closes else asyncio.CancelledError):
            await task
        assert interrupted.is_set()
        assert closes or (await awaited(engine, [1])).tokens == continuation([1], 4)

    asyncio.run(scenario())


def test_an_event_loop_hears_of_the_first_piece_and_the_end_within_one_tick(parts, monkeypatch):
    engine, _, program = parts
    monkeypatch.setattr("prism.engine.loop.monotonic", lambda: 1.0)
    permits = threading.Semaphore(0)
    program.during_step = lambda: permits.acquire(timeout=30)

    async def scenario():
        with engine.running([job := greedy([1])]):
            pieces = engine.awaited_results(job)
            asyncio.get_running_loop().call_soon(permits.release)
            first = await asyncio.wait_for(anext(pieces), 20)
            assert not job.finished
            asyncio.get_running_loop().call_soon(permits.release, 3)
            return Completion.join([first] + [piece async for piece in pieces])

    assert asyncio.run(scenario()).tokens == continuation([1], 4)


def test_the_engine_thread_may_close_it_as_a_finalizer_would(parts):
    engine, _, program = parts
    program.during_step = engine.close
    with pytest.raises(PrismError, match="closed"):
        complete(engine, [1])


def test_a_failure_outside_a_step_reaches_the_caller(parts):
    engine, batch, program = parts
    batch.step = lambda: 1 / 0
    with pytest.raises(PrismError, match="ZeroDivisionError"):
        complete(engine, [1])
    engine.close()
    assert program.closed
