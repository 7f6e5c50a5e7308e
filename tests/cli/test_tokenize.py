"""`tokenize` also shows how every command reads a prompt."""

import pytest


def test_formats(cli, path):
    arguments = "tokenize", path, "-p", "\x1bñ<|im_end|>"
    lines = [r"    27 '\x1b'", r"   195 b'\xc3'", r"   177 b'\xb1'", "   319 '<|im_end|>'"]
    assert cli(*arguments).out.splitlines() == lines
    assert cli(*arguments, "--ids").json == [27, 195, 177, 319]
    assert cli(*arguments, "--json").json["pieces"] == ["\x1b", "\ufffd", "\ufffd", "<|im_end|>"]
    assert 319 not in cli(*arguments, "--ids", "--no-parse-special").json


def test_bos(cli, variant):
    arguments = "tokenize", variant({"tokenizer.ggml.add_bos_token": True}), "-p", "x", "--ids"
    assert cli(*arguments).json == [317, 120]
    assert cli(*arguments, "--no-bos").json == [120]


@pytest.mark.parametrize(
    ("arguments", "stdin", "text"),
    [
        ([], b"x\n\n", "x\n"),
        (["-f", "-"], b"\xef\xbb\xbfx\r\ny\r\n", "x\ny"),
        (["-p", "x", "-f", "-"], b"y\n", "x\n\ny"),
        (["-p", "x"], b"not read", "x"),
        (["-p", r"x\n\t\\n\d"], b"", "x\n\t\\n\\d"),
        (["-p", r"x\n", "--no-escape"], b"", r"x\n"),
        (["-f", "-"], rb'print("a\n")', r'print("a\n")'),
    ],
)
def test_prompt_sources(cli, path, arguments, stdin, text):
    assert "".join(cli("tokenize", path, "--json", *arguments, stdin=stdin).json["pieces"]) == text


@pytest.mark.parametrize("content", [b"x\ny", b"x\ny\n", b"\xef\xbb\xbfx\r\ny\r\n"])
def test_prompt_files(cli, path, tmp_path, content):
    (file := tmp_path / "prompt.txt").write_bytes(content)
    assert cli("tokenize", path, "-f", file, "--ids").json == list(b"x\ny")


def test_other_encodings_are_refused(cli, path, tmp_path):
    (file := tmp_path / "prompt.txt").write_text("x", "utf-16")
    assert "prompt.txt is not UTF-8" in cli("tokenize", path, "-f", file).error
