import numpy as np
import pytest

import prism
from tests.encoder import tiny_bert
from tests.tiny import write_model


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    with prism.load(write_model(tmp_path_factory.mktemp("bert") / "m.gguf", *tiny_bert())) as model:
        yield model


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        ([], "a\nb\u2028c"),
        (["-f", "-", "--json"], "\ufeffa\r\n\r\n  \r\nb\u2028c\r\n\r\n"),
        (["-p", "a", "-f", "-"], "b\u2028c\n"),
        (["-p", "a\\nb\u2028c"], ""),
    ],
)
def test_each_line_is_a_text(cli, encoder, arguments, stdin):
    printed = cli("embed", encoder.path, *arguments, stdin=stdin.encode()).json
    assert np.array_equal(np.float32(printed), encoder.embed(["a", "b\u2028c"]))


def test_options(cli, encoder):
    options = "--pooling", "none", "--no-normalize", "--truncate", "-c", 4
    printed = cli("embed", encoder.path, "-p", "abc", *options).json
    assert np.array_equal(printed, encoder.embed(["ab"], pooling="none", normalize=False))


def test_refusals(cli, encoder, path):
    assert "no text" in cli("embed", encoder.path, stdin=b" \n").error
    assert "5 tokens" in cli("embed", encoder.path, "-p", "abc", "-c", 4).error
    assert "'rank'" in cli("embed", encoder.path, "-p", "a", "--pooling", "rank").error
    assert "cannot embed" in cli("embed", path, "-p", "a").error
    assert "encoder" in cli("run", encoder.path, "-p", "a").error
    assert "encoder" in cli("chat", encoder.path).error
