"""What may happen to a model's files and to a command's streams while they are in use."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import prism
from tests.architectures.test_lora import adapter_for
from tests.architectures.variants import variant
from tests.encoder import tiny_bert
from tests.tiny import tiny_model, write_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and limits")


@pytest.fixture
def path(tmp_path):
    path = write_model(tmp_path / "m.gguf", *tiny_model())
    os.utime(path, (0, 0))
    return path


@pytest.mark.parametrize("repack", [True, False])
def test_a_loaded_file_may_be_moved_over_or_removed(path, repack):
    with prism.load(path, repack=repack) as model:
        expected = model.logits("Hi")
        write_model(path.with_name("new.gguf"), *tiny_model(seed=1)).replace(path)
        np.testing.assert_array_equal(model.logits("Hi"), expected)
        path.unlink()
        np.testing.assert_array_equal(model.logits("Hi"), expected)


def test_a_loaded_file_that_is_overwritten_is_refused(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with prism.load(path.name) as model:
        monkeypatch.chdir("/")
        write_model(path, *tiny_model(seed=1))
        with pytest.raises(prism.PrismError, match=r"m\.gguf was changed after it was loaded"):
            model.chat([{"role": "user", "content": "Hi"}])


def test_a_truncated_adapter_or_encoder_is_not_read(path):
    lora = write_model(path.with_name("a.gguf"), *adapter_for(*variant("llama"))[:2])
    bert = write_model(path.with_name("b.gguf"), *tiny_bert())
    with prism.load(path, lora=lora, repack=False) as model, prism.load(bert) as encoder:
        for file, call in (lora, model.generate), (bert, encoder.embed):
            os.truncate(file, 0)
            with pytest.raises(prism.PrismError, match=f"{file.name} was changed"):
                call("Hi")


@pytest.mark.parametrize(
    ("streams", "error"),
    [
        ("2>&-", None),
        ("2>/dev/full", None),
        (">&-", "standard output is closed"),
        (">/dev/full", "No space left on device"),
        ("-f /dev/zero", "out of memory"),
    ],
)
def test_a_stream_that_is_closed_full_or_endless(path, streams, error):
    with prism.load(path) as model:
        expected = model.generate("Hi", max_tokens=4, seed=1).text
    command = shlex.join([sys.executable, "-m", "prism", "run", str(path)])
    limit = "ulimit -d 200000;" if "zero" in streams else ""
    line = f"{limit} {command} --raw -p Hi -n 4 -s 1 {streams}"
    result = subprocess.run(line, shell=True, capture_output=True)
    outcome = result.returncode, result.stdout.decode(), result.stderr.decode()
    assert outcome == ((1, "", f"error: {error}\n") if error else (0, f"{expected}\n", ""))
