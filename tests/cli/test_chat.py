import sys

import pytest

import prism
from prism.cli import chat

ALWAYS_XX = "-n", 2, "-l", f"{ord('x')}+100"


def contents(seen):
    return [[message["content"] for message in messages] for _, messages, _ in seen]


def test_keeps_the_history_until_cleared(cli, path, calls):
    seen, lines = calls("chat"), b"\xef\xbb\xbfa\r\n\r\nb\n/clear\nc\n/exit\nd\n"
    result = cli("chat", path, "-sys", "S", *ALWAYS_XX, stdin=lines)
    assert (result.status, result.out) == (0, "xx\n" * 3)
    assert contents(seen) == [["S", "a"], ["S", "a", "xx", "b"], ["S", "c"]]


def test_drops_the_oldest_turns_but_not_the_system_prompt(cli, path, model, calls):
    turns = zip(["system", "user", "assistant", "user"], ["S", "a", "xx", "b"], strict=True)
    context = model.count_tokens([{"role": role, "content": text} for role, text in turns]) + 2
    seen = calls("chat")
    result = cli("chat", path, "-sys", "S", "-c", context, *ALWAYS_XX, stdin=b"a\nb\nc\n")
    assert contents(seen)[1:] == [["S", "a", "xx", "b"], ["S", "b", "xx", "c"]]
    assert result.out == "xx\n" * 3
    assert result.err.count("the oldest turn was dropped") == 1


def test_ctrl_c_ends_only_the_reply(cli, path, calls, monkeypatch):
    whole = prism.Model.chat

    def interrupted(model, messages, **options):
        yield next(whole(model, messages, **options))
        raise KeyboardInterrupt

    monkeypatch.setattr(prism.Model, "chat", interrupted)
    seen = calls("chat")
    result = cli("chat", path, *ALWAYS_XX, stdin=b"a\nb\n")
    assert (result.status, result.out) == (0, "x\nx\n")
    assert contents(seen) == [["a"], ["a", "x", "b"]]


def test_the_history_keeps_reasoning_apart(cli, path, calls, monkeypatch):
    def thoughtful(model, messages, **options):
        yield prism.Piece("", [1], reasoning="hm")
        yield prism.Piece("yes", [2], "stop", prism.Usage(1, 0, 2))

    monkeypatch.setattr(prism.Model, "chat", thoughtful)
    seen = calls("chat")
    result = cli("chat", path, stdin=b"a\nb\n")
    assert result.out == "yes\n" * 2
    assert result.err.startswith("hm\n\n[prompt")
    assert seen[1][1][1] == {"role": "assistant", "content": "yes", "reasoning_content": "hm"}


def test_every_answer_is_constrained(cli, path):
    assert cli("chat", path, "--regex", "yes", stdin=b"a\nb\n").out == "yes\n" * 2


def test_a_message_that_cannot_fit_ends_a_pipe(cli, path):
    assert "a context of 64" in cli("chat", path, "-c", 64, stdin=b"z" * 99).error


def test_a_message_that_cannot_fit_costs_a_person_nothing(path, calls, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(chat, "_typed_lines", lambda: ["a", "z" * 99, "b"])
    seen = calls("chat")
    assert prism.cli.main(["chat", str(path), "-c", "64", *map(str, ALWAYS_XX)]) == 0
    assert contents(seen)[-1] == ["a", "xx", "b"]
    assert "error: the prompt has" in capsys.readouterr().err


def test_a_warning_is_one_line_once(cli, variant):
    result = cli("chat", variant({"tokenizer.chat_template": None}), *ALWAYS_XX, stdin=b"a\nb\n")
    (line,) = [line for line in result.err.splitlines() if "ChatML" in line]
    assert line.startswith("warning: the model has no chat template")


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["--top-p", 2], b"", "top_p"),
        (["--regex", "("], b"", "unclosed"),
        ([], b"\xff\n", "not UTF-8"),
    ],
)
def test_refusals(cli, path, arguments, stdin, cause):
    assert cause in cli("chat", path, *arguments, stdin=stdin).error
