"""`convert` and `models`."""

import pytest

import prism
from tests.conversion.checkpoints import write_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path.resolve() / "checkpoint")


def test_convert(cli, checkpoint, tmp_path):
    result = cli("convert", checkpoint, out := tmp_path / "out.gguf", "--type", "f16")
    assert (result.status, result.out) == (0, "")
    assert result.err.startswith(f"Converting to F16\nWrote {out}")
    assert {tensor.type for tensor in prism.inspect(out).tensors} == {"F16", "F32"}
    assert "'Q3'" in cli("convert", checkpoint, out, "--type", "Q3").error


def test_the_default_type_suits_the_checkpoint(cli, checkpoint, tmp_path):
    assert cli("convert", checkpoint, tmp_path / "a.gguf").err.startswith("Converting to Q8_0")
    (checkpoint / "modules.json").write_text("[]")
    assert cli("convert", checkpoint, tmp_path / "b.gguf").err.startswith("Converting to F16")


def test_a_conversion_is_announced_listed_and_removed(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("PRISM_CACHE", str(tmp_path / "cache"))
    assert cli("inspect", checkpoint).err.startswith("Converting once to a cached Q8_0")
    assert cli("inspect", checkpoint).err == ""

    name = f"{checkpoint}:Q8_0"
    assert [(x["name"], x["kind"]) for x in cli("models", "--json").json] == [(name, "conversion")]
    assert cli("models").out.splitlines()[1].startswith(f"{name}  conversion")
    assert cli("models", "--remove", name, "--json").json == []
    assert "No cached model" in cli("models", "--remove", name).error
