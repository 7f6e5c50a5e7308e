import random

import pytest

from prism.backends.interface import PAGE, Interrupted
from prism.engine.prefixes import SPARE_TOKENS
from prism.engine.scheduler import MAX_RUNNING
from prism.errors import RequestError
from tests.engine.echo import (
    STEP_TOKENS,
    VOCABULARY,
    continuation,
    echo_batch,
    fail_once,
    finish,
    greedy,
    outcome,
)

PROMPT = random.Random(0).choices(range(100), k=250)


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [
        (PROMPT, 249),
        (PROMPT[:100], 99),
        (PROMPT[:1], 0),
        *(([*PROMPT[:n], 100, *PROMPT], n) for n in (0, PAGE - 1, PAGE, PAGE + 1)),
        ([*PROMPT, *continuation(PROMPT, 4), 7], 253),
    ],
)
def test_only_the_tokens_past_the_common_prefix_are_computed(prompt, cached):
    batch, program = echo_batch()
    finish(batch, greedy(PROMPT))
    program.steps.clear()
    (result,) = finish(batch, greedy(prompt))
    assert (result.tokens, result.usage.cached_tokens) == (continuation(prompt, 4), cached)
    assert sum(program.steps) == len(prompt) - cached + 3


def test_a_job_without_the_cache_neither_takes_from_it_nor_adds_to_it():
    batch, _ = echo_batch()
    results = [finish(batch, greedy(PROMPT, cache=cache))[0] for cache in (False, True, False)]
    assert [result.usage.cached_tokens for result in results] == [0, 0, 0]


def test_the_cache_keeps_the_latest_sequence_and_a_bounded_past():
    batch, _ = echo_batch()
    first, second, long = [1] * 100, [2] * 100, [3] * (SPARE_TOKENS + 1)
    prompts = [first, second, first, long, long, second, long]
    cached = [finish(batch, greedy(prompt))[0].usage.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 99, 0, SPARE_TOKENS, 99, 0]


@pytest.mark.parametrize("seed", range(10))
def test_jobs_that_branch_leave_and_are_interrupted_never_disturb_each_other(seed):
    rng, (batch, program) = random.Random(seed), echo_batch()
    jobs, prompts = [], [PROMPT]
    for _ in range(60):
        stem = rng.choice(prompts)
        prompts.append(stem[: rng.randint(1, len(stem))] + rng.choices(PROMPT, k=rng.randrange(70)))
        jobs.append(greedy(prompts[-1], max_tokens=12))
        batch.waiting.append(jobs[-1])
        if rng.random() < 0.2:
            rng.choice(jobs[-5:]).cancelled = True
        if rng.random() < 0.2:
            fail_once(program, Interrupted())
        for _ in range(rng.randrange(4)):
            batch.step()
    finish(batch)
    assert any(job.cached > PAGE for job in jobs)
    for job, prompt in zip(jobs, prompts[1:], strict=True):
        assert job.cancelled or outcome(job).tokens == continuation(prompt, 12)


def test_a_failed_step_ends_its_jobs_and_counts_for_nothing():
    (batch, program), job, error = echo_batch(), greedy(PROMPT), MemoryError()
    batch.waiting.append(job)
    batch.step()
    fail_once(program, error)
    finish(batch)
    assert outcome(job) is error
    (result,) = finish(batch, greedy(PROMPT))
    assert (result.tokens, result.usage.cached_tokens) == (continuation(PROMPT, 4), STEP_TOKENS)


def test_an_error_in_one_job_spares_its_batch_mates():
    impossible = greedy([1], logit_bias=dict.fromkeys(range(VOCABULARY), float("-inf")))
    error, result = finish(echo_batch()[0], impossible, greedy([2]))
    assert isinstance(error, RequestError)
    assert result.tokens == continuation([2], 4)


def test_a_job_for_no_tokens_takes_no_step():
    batch, program = echo_batch()
    (result,) = finish(batch, greedy(PROMPT, max_tokens=0))
    assert (result.tokens, result.finish_reason, program.steps) == ([], "length", [])


def test_jobs_past_the_limit_wait_their_turn():
    batch, _ = echo_batch()
    jobs = [greedy([token], max_tokens=50) for token in range(MAX_RUNNING + 3)]
    batch.waiting.extend(jobs)
    batch.step()
    assert list(batch.waiting) == jobs[MAX_RUNNING:]
    finish(batch)
    assert all(len(outcome(job).tokens) == 50 for job in jobs)


def test_a_step_is_cut_short_only_when_all_its_jobs_are_cancelled():
    (batch, program), jobs = echo_batch(), [greedy([1]), greedy([2])]
    batch.waiting.extend(jobs)
    batch.step()
    for expected, job in enumerate(jobs):
        job.cancelled = True
        batch.interrupt()
        assert program.interruptions == expected
