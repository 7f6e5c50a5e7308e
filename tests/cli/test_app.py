import signal
import subprocess
import sys
import threading
from functools import partial

import pytest

import prism
from prism.backends.cpu.program import CpuProgram

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and pipes")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "prism", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, check=True).stderr.decode().splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


@pytest.fixture
def endless(path):
    """A process that has begun a very long reply."""
    arguments = "run", str(path), "-p", "a", "-c", "100000", "-l", "120+100"
    command = [sys.executable, "-m", "prism", *arguments]
    # A test run that was started in the background ignores Ctrl-C, and a child would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=listen, **pipes) as process:
        try:
            assert process.stdout.read(1) == b"x"
            yield process
        finally:
            process.kill()


def test_version_and_help(cli):
    assert cli("--version").out == f"prism {prism.__version__}\n"
    assert cli().out == cli("--help").out
    assert "tokenize" in cli().out


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["fly"], 2, "No such command 'fly'"),
        (["inspect"], 2, "MODEL"),
        (["inspect", "[red]\x1b\n.gguf"], 1, r"No such file or folder: '[red]\x1b\n.gguf'"),
        (["inspect", __file__], 1, "not a GGUF file"),
    ],
)
def test_a_failure_is_one_line(cli, arguments, status, cause):
    result = cli(*arguments)
    assert cause in result.error
    assert result.status == status


def test_help_imports_nothing_slow():
    assert imported_by("--help") & {"typer", "rich", "numpy", "prompt_toolkit"} == {"typer"}


def test_a_warm_run_imports_only_what_it_needs(path, model):
    slow = {"numpy", "rich", "prompt_toolkit", "numba", "huggingface_hub"}
    assert imported_by("run", path, "-p", "a", "-n", 1) & slow == {"numpy"}


@posix_only
def test_ctrl_c_exits_130(model, endless):
    endless.send_signal(signal.SIGINT)
    assert endless.communicate(timeout=60)[1] == b""
    assert endless.returncode == 130


@posix_only
def test_ctrl_c_ends_a_long_prompt(cli, path, monkeypatch):
    steps, run = [], CpuProgram.run

    def interrupted(program, *arguments):
        steps.append(None)
        if len(steps) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return run(program, *arguments)

    monkeypatch.setattr(CpuProgram, "run", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = cli("run", path, "--raw", "-c", 200_000, "-p", "x" * 100_000)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.status, result.out) == (130, "\n")
    assert len(steps) < 100_000 // 512


@posix_only
def test_a_closed_pipe_ends_quietly(model, endless):
    endless.stdout.close()
    assert endless.stderr.read() == b""
