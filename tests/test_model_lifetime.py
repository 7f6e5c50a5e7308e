"""Threads and memory: what a model takes, and that every way of ending gives it back."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import psutil
import pytest

import prism
from prism.backends.cpu import weights
from tests.tiny import tiny_model, write_model


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "m.gguf", *tiny_model())


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    gc.disable()  # Nothing here may have to wait for the collector.
    yield
    gc.enable()
    assert set(threading.enumerate()) <= before


def run_python(path, code):
    start = "import os, sys, prism\nmodel = prism.load(sys.argv[1], threads=2)\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", start + code, path]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_closing_frees_the_file_and_the_weights_even_with_a_stream_open(path, monkeypatch):
    packed, allocate = [], weights.allocate

    def spy(*arguments, **options):
        memory = allocate(*arguments, **options)
        packed.append(weakref.ref(memory))
        return memory

    def is_mapped():
        return str(path) in Path("/proc/self/maps").read_text()

    monkeypatch.setattr(weights, "allocate", spy)
    with prism.load(path, threads=2) as model:
        stream = model.stream("Hi", ignore_eos=True)
        next(stream)
        assert is_mapped()
        assert packed[0]() is not None
    model.close()
    prism.inspect(path)
    assert not is_mapped()
    assert packed[0]() is None


def test_a_stream_keeps_its_model_alive_and_then_lets_it_close(path):
    stream = prism.load(path, threads=2).stream("Hi", max_tokens=5, ignore_eos=True)
    assert len(list(stream)) == 5


def test_memory_follows_use_and_not_the_context(tmp_path, path):
    prism.load(path).close()
    long = write_model(tmp_path / "long.gguf", *tiny_model(context=1 << 20))
    before = psutil.Process().memory_info().rss
    with prism.load(long) as model:
        model.generate("Hi", max_tokens=4)
        assert model.context == 1 << 20
        assert psutil.Process().memory_info().rss - before < 32 << 20


def test_a_model_or_a_request_that_cannot_fit_is_refused_with_the_numbers(path):
    needed = prism.inspect(path, context=128).memory.total
    with pytest.raises(prism.RequestError, match=r"limit is 1\.0 MiB, .* at least \d+\.\d MiB"):
        prism.load(path, memory_limit=1 << 20)
    with prism.load(path, context=128, memory_limit=needed) as model:
        assert len(model.generate([1], ignore_eos=True).tokens) == 127
    with prism.load(path, memory_limit=needed) as model:
        with pytest.raises(prism.RequestError, match=r"would need .* 129 tokens.* holds 128"):
            model.generate([1] * 129)
        with pytest.raises(prism.RequestError, match="max_tokens would need"):
            model.generate([1] * 100, max_tokens=30)
        with pytest.raises(prism.RequestError, match=r"index of tokens needs 0\.2 MiB"):
            model.generate([1], regex="a")
        results = model.generate([[1] * 100, [2] * 128], ignore_eos=True)
    assert [(len(x.tokens), x.finish_reason) for x in results] == [(29, "length"), (1, "length")]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may keep what is given back")
def test_the_pages_of_a_finished_request_go_back_to_the_system(tmp_path):
    wide = tiny_model(layers=4, heads=8, kv_heads=8, head_width=256)
    with prism.load(write_model(tmp_path / "wide.gguf", *wide)) as model:
        model.generate([1] * 512, max_tokens=1, cache=False)
        model.generate([1], max_tokens=1)
        before = psutil.Process().memory_info().rss
        model.generate([[token] * 600 for token in range(8)], max_tokens=30, cache=False)
        model.generate([1], max_tokens=1)
        assert psutil.Process().memory_info().rss - before < 32 << 20  # Of 160 MiB.


@pytest.mark.parametrize(
    ("vocabulary", "changes", "options", "message"),
    [
        (320, {"tokenizer.ggml.model": "novel"}, {}, "novel"),
        (300, {}, {}, "320 tokens, but the weights only 300"),
        (320, {}, {"chat_template": 5}, "chat template"),
    ],
)
def test_a_failed_load_leaves_no_thread(tmp_path, vocabulary, changes, options, message):
    tensors = tiny_model(vocabulary=vocabulary)[1]
    path = write_model(tmp_path / "m.gguf", tiny_model()[0] | changes, tensors)
    before = threading.active_count()
    with pytest.raises(prism.PrismError, match=message) as caught:
        prism.load(path, threads=2, **options)
    assert threading.active_count() == before, caught  # Its traceback still holds the model.


def test_exit_in_mid_stream_is_clean_and_a_seed_repeats_across_processes(path):
    code = """
print(model.generate("Hi", seed=0, max_tokens=8).tokens)
stream = model.stream("Hi", ignore_eos=True)
next(stream)
"""
    with prism.load(path) as model:
        assert run_python(path, code) == f"{model.generate('Hi', seed=0, max_tokens=8).tokens}\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_load_its_own_model(path):
    code = """
expected = model.logits("Hi")
stream = model.stream("Hi", ignore_eos=True)
next(stream)
if os.fork():
    assert os.wait()[1] == 0
else:
    try:
        list(stream)  # It must not hang, whether or not it had ended by the fork.
    except prism.PrismError as error:
        assert "spawn" in str(error)
    try:
        model.generate("Hi")
    except prism.PrismError as error:
        print(error)
    model.close()
    model = prism.load(sys.argv[1], threads=2)
assert (model.logits("Hi") == expected).all()
"""
    assert "spawn" in run_python(path, code)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are resident")
def test_a_packed_model_does_not_keep_its_file_in_memory_too(tmp_path):
    model = tiny_model(type="F16", layers=8, width=256, feed_forward=512, tied=True)
    path = write_model(tmp_path / "m.gguf", *model)
    with prism.load(path):
        (mapped,) = (x for x in psutil.Process().memory_maps() if x.path == str(path))
    assert mapped.rss < path.stat().st_size / 25
