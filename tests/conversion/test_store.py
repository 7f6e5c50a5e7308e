import subprocess
import sys

import pytest

from prism.conversion import cached_models, remove_model, resolve
from prism.errors import ModelError

SCRIPT = """
import os, time
from prism.conversion import resolve

def progress(stage, done, total):
    {}

print(resolve("owner/repo", progress))
"""


def start_download(on_progress):
    command = [sys.executable, "-c", SCRIPT.format(on_progress)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def listing():
    return {model.name: model.kind for model in cached_models()}


@pytest.fixture(autouse=True)
def files(hub):
    hub.files = {"m-Q4_K_M.gguf": b"four" * 1000, "m-Q8_0.gguf": b"eight"}


def test_models_are_listed_and_removed_one_at_a_time(checkpoint, tmp_path):
    assert cached_models() == []
    paths = {resolve(model) for model in ("owner/repo", "owner/repo:Q8_0", checkpoint)}
    assert listing() == {
        "owner/repo:Q4_K_M": "download",
        "owner/repo:Q8_0": "download",
        f"{checkpoint.resolve()}:Q8_0": "conversion",
    }
    assert {model.path for model in cached_models()} == paths
    assert all(0 <= model.size - model.path.stat().st_size < 1000 for model in cached_models())

    foreign = tmp_path / "cache" / "models" / "theirs" / "manifest.json"
    foreign.parent.mkdir()
    foreign.write_text('{"name": "theirs"}')
    remove_model("owner/repo")
    remove_model(f"{checkpoint.resolve()}:Q8_0")
    assert listing() == {"owner/repo:Q8_0": "download"}
    assert sum(path.exists() for path in paths) == 1
    for name in "owner/repo", "theirs", "..", "":
        with pytest.raises(ModelError, match="No cached model"):
            remove_model(name)
    assert foreign.exists() and (checkpoint / "model.safetensors").exists()


def test_a_deleted_file_is_fetched_again():
    resolve("owner/repo:Q8_0").unlink()
    assert resolve("owner/repo:Q8_0").read_bytes() == b"eight"


def test_two_processes_download_once(hub):
    # The pause keeps the first at work while the second arrives.
    processes = [start_download("time.sleep(0.2)") for _ in range(2)]
    outputs = {process.communicate()[0].strip() for process in processes}
    assert outputs == {str(resolve("owner/repo"))}
    assert hub.downloads == ["m-Q4_K_M.gguf"]


def test_a_process_says_that_it_waits_and_takes_over_if_the_other_dies():
    stages = []
    with start_download("print(flush=True); time.sleep(60)") as other:
        other.stdout.readline()
        path = resolve("owner/repo", lambda stage, *counts: (stages.append(stage), other.kill()))
    assert stages[0].startswith("Waiting for another process")
    assert path.read_bytes() == b"four" * 1000


def test_a_killed_download_is_never_used(hub):
    start_download("if done == total: os._exit(9)").communicate()
    assert listing() == {"owner/repo:Q4_K_M": "unfinished"}
    assert resolve("owner/repo").read_bytes() == b"four" * 1000
    assert listing() == {"owner/repo:Q4_K_M": "download"}
    assert hub.downloads == ["m-Q4_K_M.gguf"] * 2


def test_an_interrupted_conversion_leaves_nothing(checkpoint):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(checkpoint, interrupt)
    assert cached_models() == []


def test_a_cache_that_cannot_be_written(checkpoint, monkeypatch):
    monkeypatch.setenv("PRISM_CACHE", str(checkpoint / "config.json"))
    with pytest.raises(ModelError, match="Set PRISM_CACHE"):
        resolve(checkpoint)
