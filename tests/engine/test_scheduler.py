from types import SimpleNamespace

import pytest

from prism.engine.scheduler import SHARED_STEP_TOKENS, Limits, plan_step


def generating(length, computed=0):
    return SimpleNamespace(
        tokens=[0] * length,
        computed=computed,
        first_output=length - 1,
        is_decoding=computed == length - 1 < 99,
    )


def scoring(length, computed=0):
    return SimpleNamespace(
        tokens=[0] * length, computed=computed, first_output=0, is_decoding=False
    )


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        ([], []),
        ([generating(512)], [(0, 512, 1)]),
        ([generating(513)], [(0, 512, 0)]),
        ([generating(513, 512)], [(0, 1, 1)]),
        ([generating(500), generating(30), generating(5)], [(0, 500, 1), (1, 12, 0)]),
        ([generating(900), generating(300), generating(5)], [(2, 5, 1), (1, 251, 0), (0, 256, 0)]),
        ([generating(900), generating(900)], [(0, 512, 0)]),
        ([scoring(900), scoring(9)], [(1, 2, 2), (0, 2, 2)]),
        ([generating(900), generating(9, 8)], [(1, 1, 1), (0, SHARED_STEP_TOKENS, 0)]),
        ([scoring(100)], [(0, 4, 4)]),
        ([scoring(100), generating(9, 8)], [(1, 1, 1), (0, 3, 3)]),
        ([scoring(100), generating(9)], [(0, 4, 4), (1, 8, 0)]),
        ([generating(n + 1, n) for n in range(6)], [(n, 1, 1) for n in range(4)]),
    ],
)
def test_decodes_come_first_and_no_limit_is_passed(jobs, expected):
    shares = plan_step(jobs, Limits(tokens=512, outputs=4))
    assert [(jobs.index(job), tokens, outputs) for job, tokens, outputs, _ in shares] == expected


def test_a_sequence_that_must_stay_whole_waits_for_room_and_lets_others_pass():
    jobs = [
        SimpleNamespace(tokens=[0] * n, computed=0, first_output=n, is_decoding=False)
        for n in (300, 300, 1, 211)
    ]
    shares = plan_step(jobs, Limits(tokens=512, outputs=0, whole=True))
    assert [(tokens, outputs) for _, tokens, outputs, _ in shares] == [(300, 0), (1, 0), (211, 0)]
