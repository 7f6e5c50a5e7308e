import random
from dataclasses import replace

import pytest

from prism.backends.interface import PAGE, Interrupted
from prism.engine.prefixes import MAX_KEPT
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


def cached_tokens(batch, *prompts):
    return [finish(batch, greedy(prompt))[0].usage.cached_tokens for prompt in prompts]


def test_the_least_recently_used_sequence_goes_first():
    batch, _ = echo_batch()
    prompts = [[token] * 9 for token in range(MAX_KEPT + 1)]
    cached_tokens(batch, *prompts[:-1], prompts[0], prompts[-1])
    assert cached_tokens(batch, prompts[0], prompts[2], prompts[1]) == [8, 8, 0]


def test_a_prefix_that_all_share_renews_no_old_sequence():
    batch, _ = echo_batch(pages=16)
    prompts = [[100, token, token] for token in range(5)]
    cached_tokens(batch, *prompts)
    assert cached_tokens(batch, prompts[1], prompts[0]) == [2, 1]


def test_old_sequences_make_way_when_the_room_shrinks():
    batch, program = echo_batch(pages=12)
    cached_tokens(batch, *([token] * 250 for token in range(3)))
    program.rooms[0] = replace(program.rooms[0], nbytes=8)
    batch.step()
    assert batch.roster.ledger.counts.total() == 8


def test_an_error_that_its_caller_keeps_holds_no_memory():
    batch, _ = echo_batch(pages=4)
    (error,) = finish(batch, greedy(PROMPT, max_tokens=99))
    (result,) = finish(batch, greedy([100] * 150))
    assert result.tokens == continuation([100] * 150, 4)
    assert isinstance(error, RequestError)


def test_a_long_prompt_and_a_stream_of_short_ones_do_not_stall_each_other():
    (batch, _), long = echo_batch(), greedy(PROMPT * 4, max_tokens=1)
    batch.roster.waiting.append(long)
    short = [greedy([100, token] * 20, max_tokens=1, cache=False) for token in range(99)]
    batch.roster.waiting.extend(short)
    batch.step()
    assert short[0].finished
    for _ in range(2 * len(long.tokens) // STEP_TOKENS):
        batch.step()
    assert outcome(long).tokens == continuation(PROMPT * 4, 1)
    assert not short[-1].finished


def test_old_sequences_take_only_a_quarter_of_the_room():
    batch, _ = echo_batch(pages=40)
    prompts = [[token] * 100 for token in range(9)]
    cached_tokens(batch, *prompts)
    assert batch.roster.ledger.counts.total() == 10
    assert cached_tokens(batch, prompts[4], prompts[3]) == [99, 0]


def test_a_batch_computes_each_common_prefix_once():
    batch, program = echo_batch()
    prompts = [[*PROMPT[:common], 100, n] for n, common in enumerate((130, 250, 250, 130, 5))]
    results = finish(batch, *(greedy(prompt, max_tokens=1) for prompt in prompts))
    assert [x.tokens for x in results] == [continuation(prompt, 1) for prompt in prompts]
    assert [x.usage.cached_tokens for x in results] == [0, 130, 251, 131, 0]
    assert sum(program.steps) == 132 + 122 + 1 + 1 + 7


def test_a_job_that_waits_for_a_prefix_outlives_the_job_that_was_computing_it():
    (batch, _), leader, follower = echo_batch(), greedy(PROMPT), greedy(PROMPT)
    batch.roster.waiting.extend([leader, follower])
    batch.step()
    leader.cancelled = True
    finish(batch)
    result = outcome(follower)
    assert (result.tokens, result.usage.cached_tokens) == (continuation(PROMPT, 4), STEP_TOKENS)


def test_prompts_wait_for_memory():
    batch, _ = echo_batch(pages=11)
    jobs = [greedy([token] * 250) for token in range(3)]
    batch.roster.waiting.extend(jobs)
    batch.step()
    assert list(batch.roster.waiting) == jobs[2:]


def test_replies_that_outgrow_the_memory_make_way_and_end_as_they_would_alone():
    (batch, program), prompts = echo_batch(pages=6), [[1], [2], [3]]
    results = finish(batch, *(greedy(prompt, max_tokens=200) for prompt in prompts))
    assert [x.tokens for x in results] == [continuation(prompt, 200) for prompt in prompts]
    assert [x.usage.cached_tokens for x in results] == [0, 0, 0]
    assert program.steps[0] == 3
    assert sum(program.steps) > 600


@pytest.mark.parametrize(("draft", "most"), [(None, 8), (3, 4), (0, 1)])
def test_an_earlier_reply_is_a_draft_for_the_next(draft, most):
    batch, program = echo_batch()
    finish(batch, greedy(PROMPT, max_tokens=80, draft=draft))
    program.steps.clear()
    (result,) = finish(batch, greedy(PROMPT, max_tokens=80, draft=draft))
    assert result.tokens == continuation(PROMPT, 80)
    assert max(program.steps) <= most
    assert (len(program.steps) < 60) == (draft != 0)


def test_a_job_without_the_cache_neither_gives_drafts_to_others_nor_takes_theirs():
    batch, program = echo_batch()
    for cache in (False, True, False):
        program.steps.clear()
        finish(batch, greedy([1], max_tokens=40, draft=None, cache=cache))
        assert len(program.steps) > 36


@pytest.mark.parametrize("pages", [12, 1000])
@pytest.mark.parametrize("seed", range(10))
def test_jobs_that_branch_leave_and_are_interrupted_never_disturb_each_other(seed, pages):
    rng, (batch, program) = random.Random(seed), echo_batch(pages)
    jobs, prompts = [], [PROMPT]
    for _ in range(60):
        stem = rng.choice(prompts)
        prompts.append(
            stem[: rng.randint(1, len(PROMPT))] + rng.choices(PROMPT, k=rng.randrange(70))
        )
        jobs.append(greedy(prompts[-1], max_tokens=12, draft=rng.randrange(4)))
        batch.roster.waiting.append(jobs[-1])
        if rng.random() < 0.2:
            rng.choice(jobs[-5:]).cancelled = True
        if rng.random() < 0.2:
            fail_once(program, Interrupted())
        for _ in range(rng.randrange(4)):
            batch.step()
            assert batch.roster.ledger.counts.total() <= pages
    finish(batch)
    results = [(outcome(x), y) for x, y in zip(jobs, prompts[1:], strict=True) if not x.cancelled]
    assert any(result.usage.cached_tokens > PAGE for result, _ in results)
    assert all(result.tokens == continuation(prompt, 12) for result, prompt in results)


def test_a_failed_step_ends_its_jobs_and_counts_for_nothing():
    (batch, program), job, error = echo_batch(), greedy(PROMPT), MemoryError()
    batch.roster.waiting.append(job)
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
    batch.roster.waiting.extend(jobs)
    batch.step()
    assert list(batch.roster.waiting) == jobs[MAX_RUNNING:]
    finish(batch)
    assert all(len(outcome(job).tokens) == 50 for job in jobs)


def test_a_step_is_cut_short_only_when_all_its_jobs_are_cancelled():
    (batch, program), jobs = echo_batch(), [greedy([1]), greedy([2])]
    batch.roster.waiting.extend(jobs)
    batch.step()
    for expected, job in enumerate(jobs):
        job.cancelled = True
        batch.interrupt()
        assert program.interruptions == expected
