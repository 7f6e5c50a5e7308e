from itertools import count

import pytest

from prism.cli import speed


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look at the clock takes one second."""
    monkeypatch.setattr(speed, "perf_counter", count().__next__)


def test_json(cli, path, model):
    arguments = "-p", "4,8", "-n", 3, "-r", 2, "-t", 1, "--json"
    report = cli("bench", path, *arguments).json
    results = report.pop("results")
    assert report == {"model": str(path), "isa": model.isa, "threads": 1}
    assert results == [
        {"test": test, "tokens": tokens, "depth": 0, "tokens_per_second": [x, x], "median": x}
        for test, tokens, x in [("prompt", 4, 4), ("prompt", 8, 8), ("decode", 3, 1)]
    ]


def test_nothing_is_reused_or_drafted(cli, path, calls):
    seen = calls("stream")
    cli("bench", path, "-p", 0, "-n", 3, "-r", 2)
    plain = {"temperature": 0, "ignore_eos": True, "draft": 0, "cache": False, "max_tokens": 4}
    assert [options for _, _, options in seen] == [plain] * 3


def test_a_depth_is_cached_and_may_exceed_the_trained_context(cli, path):
    report = cli("bench", path, "-p", 100, "-n", 2, "-d", 1100, "-r", 1, "--json").json
    prompt, decode = report["results"]
    assert (prompt["depth"], prompt["median"]) == (1100, 100)
    assert (decode["depth"], decode["median"]) == (1100, 1)


def test_table_of_several_thread_counts(cli, path):
    lines = cli("bench", path, "-p", 4, "-n", 0, "-r", 1, "-t", "1,2").out.splitlines()
    assert [line.split()[1:6] for line in lines[1:]] == [
        [threads, "prompt", "4", "0", "4.0"] for threads in "12"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("-p 1,x", "'1,x'"), ("-d -1", "'-1'"), ("-p 0 -n 0", "nothing to measure"), ("-r 0", "-r")],
)
def test_refusals(cli, path, arguments, cause):
    assert cause in cli("bench", path, *arguments.split()).error


def test_profile_counts_the_work_of_each_op(cli, path):
    arguments = "-p", 10, "-n", 0, "-r", 1, "--profile"
    report = cli("bench", path, *arguments, "--json").json
    ops = {op["name"]: op for op in report["results"][0]["ops"]}
    # Two layers of four heads of 16, over 1 + 2 + ... + 10 keys and as many values.
    assert ops["attention"]["operations"] == 2 * 4 * 16 * 55 * 2 * 2
    head = ops["matmul F32 320x64"]
    assert (head["nbytes"], head["operations"]) == (4 * 320 * 64, 2 * 320 * 64)
    assert report["limits"].keys() == {"bytes_per_second", "operations_per_second"}
    assert "GOP/s (of " in cli("bench", path, *arguments).out
