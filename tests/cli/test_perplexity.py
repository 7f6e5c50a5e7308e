from dataclasses import asdict

import pytest

from tests.tiny import tiny_model, write_model

TEXT = "Hello world, it is 12 or 34.\n\nThe café was in the system.\n" * 3 + "The end"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXT}\n", encoding="utf-8")
    return tmp_path / "text.txt"


def test_json_holds_the_result_of_the_library(cli, path, model, file):
    for arguments, chunks in [([], None), (["--chunks", -1], None), (["--chunks", 2], 2)]:
        printed = cli("perplexity", path, "-f", file, "-c", 16, "--json", *arguments)
        assert printed.json == asdict(model.perplexity(TEXT, chunk=16, chunks=chunks))
        assert "Scoring" in printed.err


def test_a_text_saved_on_windows_scores_the_same(cli, path, file):
    arguments = "perplexity", "-m", path, "-c", 16, "--json"
    expected = cli(*arguments, "-f", file).json
    file.write_text(f"{TEXT}\n", encoding="utf-8-sig", newline="\r\n")
    assert cli(*arguments, "-f", file).json == expected
    assert cli(*arguments, stdin=file.read_bytes()).json == expected


def test_the_table_gives_the_divergence_only_with_a_reference(cli, path, file, tmp_path):
    arguments = "perplexity", path, "-f", file, "-c", 16
    assert "KL" not in cli(*arguments).out
    arguments += "--reference", write_model(tmp_path / "other.gguf", *tiny_model(seed=1))
    table, result = cli(*arguments).out, cli(*arguments, "--json").json
    for figure in ["{perplexity:.4f}", "{mean_kl:.6f}", "{p99_kl:.6f}", "{top_agreement:.2%}"]:
        assert figure.format(**result) in table


def test_a_file_as_its_own_reference_shows_the_cost_of_the_small_cache(cli, path, file):
    arguments = "perplexity", path, "-f", file, "-c", 16, "--reference", path, "--json"
    assert cli(*arguments).json["mean_kl"] == 0
    assert 0 < cli(*arguments, "--cache-bits", 8).json["mean_kl"] < 1e-3


def test_refusals(cli, path, file, tmp_path):
    other = write_model(tmp_path / "other.gguf", *tiny_model(vocabulary=300))
    arguments = "perplexity", path, "-f", file
    assert "too short" in cli(*arguments).error
    assert "other.gguf has another vocabulary" in cli(*arguments, "--reference", other).error
    assert "'-c'" in cli(*arguments, "-c", 0).error
    assert "chunks must be" in cli(*arguments, "--chunks", 0).error
    assert "missing.txt" in cli("perplexity", path, "-f", tmp_path / "missing.txt").error
