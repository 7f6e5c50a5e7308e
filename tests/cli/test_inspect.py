import math

import pytest

import prism


@pytest.fixture
def odd(variant):
    changes = {"general.name": "[bold]a[/b] :smile: @@", "odd\x1b[2J": [math.nan, -math.inf, 0.5]}
    path = variant(changes)
    path.write_bytes(path.read_bytes().replace(b" @@", b" \x1b\xff", 1))
    return path


def test_json(cli, path):
    report, plan = cli("inspect", path, "--json").json, prism.inspect(path).plan
    assert (report["path"], report["nbytes"]) == (str(path), path.stat().st_size)
    assert report["metadata"]["tokenizer.ggml.token_type"] == [1] * 317 + [3] * 3
    first = {"name": "token_embd.weight", "type": "F32", "shape": [320, 64], "nbytes": 81920}
    assert report["tensors"][0] == first
    assert report["plan"]["nbytes"] == plan.nbytes < report["plan"]["nbytes_without_reuse"]


def test_text(cli, path):
    lines = [" ".join(line.split()) for line in cli("inspect", path).out.splitlines()]
    assert "llama.block_count 2" in lines
    assert "tokenizer.ggml.token_type [1, 1, 1, 1, ... 320 in all]" in lines
    assert "token_embd.weight F32 [320, 64] 80.0 KiB" in lines
    assert "Tensors 21 F32" in lines
    assert [line.split()[0] for line in lines[-7:-4]] == ["with", "without", "Peak"]


def test_odd_metadata_is_valid_json(cli, odd):
    metadata = cli("inspect", odd, "--json").json["metadata"]
    assert metadata["general.name"] == "[bold]a[/b] :smile: \x1b\ufffd"
    assert metadata["odd\x1b[2J"] == ["nan", "-inf", 0.5]


def test_odd_metadata_stays_text(cli, odd):
    out = cli("inspect", odd).out
    assert r"'[bold]a[/b] :smile: \x1b\udcff'" in out
    assert r"odd\x1b[2J" in out


def test_says_why_a_file_cannot_run(cli, variant):
    result = cli("inspect", variant({"general.architecture": "unheard"}))
    assert result.status == 0
    assert result.out.splitlines()[-1].startswith("Cannot run")
