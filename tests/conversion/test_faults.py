"""Real kills and failed writes, in processes of their own. After each, the next run is right."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import prism
from prism.conversion import cached_models, resolve
from tests.tiny import tiny_model, write_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

SCRIPT = """
import os, resource, signal, sys
import prism
from prism.conversion import resolve

source, out = sys.argv[1:]

def progress(stage, done, total):
    if done and stage.startswith(("Converting", "Quantising")):
        os.kill(os.getpid(), signal.SIGKILL)
"""
FULL_DISK = """
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
progress = lambda *report: None
"""
CALLS = {
    "convert": "prism.convert(source, out, progress=progress)",
    "quantize": "prism.quantize(source, out, 'Q8_0', method='rtn', progress=progress)",
}


def start(code, source="", out=""):
    command = [sys.executable, "-B", "-c", SCRIPT + code, str(source), str(out)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def failure(*arguments):
    """The last line of a traceback."""
    return start(*arguments).communicate()[1].splitlines()[-1]


def large_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 1000]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "m.gguf"


@pytest.mark.parametrize("call", CALLS)
def test_a_kill_or_a_full_disk_spares_the_old_output_and_leaves_no_pile(checkpoint, out, call):
    source = write_model(checkpoint / "m.gguf", *tiny_model()) if call == "quantize" else checkpoint
    out.write_bytes(b"old")
    for _ in range(2):
        with start(CALLS[call], source, out) as process:
            assert process.wait() == -signal.SIGKILL
        assert out.read_bytes() == b"old"
        assert len(large_files(out.parent)) == 1

    line = failure(FULL_DISK + CALLS[call], source, out)
    assert line.endswith(f"ModelError: Cannot write {out}: File too large.")
    assert (list(out.parent.iterdir()), out.read_bytes()) == ([out], b"old")


def test_two_writers_of_one_file_do_not_mix(checkpoint, out):
    def meanwhile(stage, done, total):
        if done == total:
            with pytest.raises(prism.RequestError, match="Another process is writing"):
                prism.convert(checkpoint, out, "F32")

    written = prism.convert(checkpoint, out, progress=meanwhile).read_bytes()
    assert written == prism.convert(checkpoint, out).read_bytes()
    assert list(out.parent.iterdir()) == [out]


def test_a_pipe_or_a_device_is_neither_replaced_nor_read(checkpoint, out):
    os.mkfifo(out)
    with pytest.raises(prism.RequestError, match="a device or a pipe"):
        prism.convert(checkpoint, out)
    with pytest.raises(prism.ModelError, match="a pipe or a device"):
        prism.load(out)
    assert out.is_fifo()


def test_a_download_that_is_killed_cut_or_out_of_room(hub, tmp_path):
    content = bytes(range(256)) * 1000
    hub.files, hub.cuts = {"m.gguf": content}, [lambda: process.kill()]
    with start("resolve('owner/repo')") as process:
        assert process.wait() == -signal.SIGKILL
    assert [model.kind for model in cached_models()] == ["unfinished"]

    line = failure(FULL_DISK + "resolve('owner/repo')")
    assert "ModelError: Cannot download owner/repo" in line and "File too large" in line
    assert large_files(tmp_path) == cached_models() == []

    hub.cuts = [lambda: None]
    path = resolve("owner/repo")
    assert (path.read_bytes(), large_files(tmp_path), hub.cuts) == (content, [path], [])


def test_a_killed_conversion_is_never_taken_from_the_cache(checkpoint, out):
    with start("resolve(source, progress)", checkpoint) as process:
        assert process.wait() == -signal.SIGKILL
    path = resolve(checkpoint)
    assert path.read_bytes() == prism.convert(checkpoint, out).read_bytes()
    assert large_files(Path(os.environ["PRISM_CACHE"])) == [path]
