import pytest

import prism


@pytest.fixture
def run(cli, path):
    return lambda *options: cli("run", path, "-p", "Hi", "-n", 3, "-s", 0, *options)


@pytest.fixture
def keywords(monkeypatch):
    seen, load = {}, prism.load
    monkeypatch.setattr(prism, "load", lambda name, **given: seen.update(given) or load(name))
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--memory-limit 1.5G", {"memory_limit": 3 << 29}),
        ("--memory-limit 900MiB", {"memory_limit": 900 << 20}),
        ("--memory-limit 4096", {"memory_limit": 4096}),
        ("-ngl 99 --cpu-moe", {"gpu_layers": 99, "cpu_moe": True}),
        ("-ngl auto", {"gpu_layers": "auto"}),
        ("-ctk q8_0 -ctv q8_0", {"cache_bits": 8}),
        ("-ctk f16 --jinja", {"cache_bits": 16, "memory_limit": None, "gpu_layers": 0}),
    ],
)
def test_options_reach_the_library(run, keywords, options, expected):
    assert run(*options.split()).status == 0
    assert keywords.items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--memory-limit lots", "900M"),
        ("--memory-limit 1M", "needs at least"),
        ("-ngl some", "all or auto"),
        ("-ctk q8_0", "one type"),
        ("-ctv q4_0", "q8_0"),
        ("--cache-bits 4", "16 or 8"),
    ],
)
def test_bad_options_are_refused(run, options, message):
    assert message in run(*options.split()).error


def test_llama_cpps_tuning_changes_nothing_and_says_so(run):
    result = run("-b", 64, "-ub", 32, "-tb", 4, "-np", 2, "-fa", "on")
    assert (result.status, result.out) == (0, run().out)
    assert "no effect" in result.err
