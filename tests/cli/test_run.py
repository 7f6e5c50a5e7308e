import math
import os
import shutil
import sys

import pytest

HELLO = [{"role": "user", "content": "Hello"}]


def test_answers_through_the_template(cli, path, model):
    expected = model.chat(HELLO, max_tokens=8, seed=0)
    result = cli("run", path, "-p", "Hello", "-n", 8, "-s", 0)
    assert (result.status, result.out) == (0, expected.text + "\n")
    assert result.err.startswith(f"[prompt: {expected.usage.prompt_tokens} tokens")


def test_completes_when_raw_or_without_a_template(cli, path, model, variant):
    expected = model.generate("Hello", max_tokens=8, temperature=0).text + "\n"
    arguments = "-p", "Hello", "-n", 8, "--temp", 0
    assert cli("run", "-m", path, "--raw", *arguments).out == expected
    assert cli("run", variant({"tokenizer.chat_template": None}), *arguments).out == expected


def test_template_file_replaces_the_models(cli, path, model, tmp_path):
    (template := tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}", "utf-8-sig")
    result = cli("run", path, "-p", "Hi", "-n", 8, "-s", 1, "--chat_template_file", template)
    assert result.out == model.generate("Q: Hi", max_tokens=8, seed=1).text + "\n"


def test_options_reach_the_model(cli, path, calls):
    seen = calls("chat")
    line = (
        r"-p a\tb -sys c\nd -n 2 -r x -r y\n -s 3 --temp 0 --top_k 4 --top-p 0.5 --min-p 0 "
        "--repeat-penalty 2 --repeat-last-n 5 --presence-penalty 0.25 --frequency-penalty -1 "
        "--ignore-eos -l 7+1.5 --logit-bias 8-inf -c 64 -t 0 -ngl 0 --draft 3 -rea off"
    )
    assert cli("run", path, *line.split()).status == 0
    ((model, messages, options),) = seen
    assert (model.context, model.threads) == (64, os.cpu_count())
    assert messages == [{"role": "system", "content": "c\nd"}, {"role": "user", "content": "a\tb"}]
    assert options == {
        "stream": True,
        "max_tokens": 2,
        "stop": ["x", "y\n"],
        "seed": 3,
        "temperature": 0,
        "top_k": 4,
        "top_p": 0.5,
        "min_p": 0,
        "repeat_penalty": 2,
        "repeat_last_n": 5,
        "presence_penalty": 0.25,
        "frequency_penalty": -1,
        "ignore_eos": True,
        "logit_bias": {7: 1.5, 8: -math.inf},
        "draft": 3,
        "reasoning": False,
    }


def test_unset_options_take_the_files_values(cli, model, variant):
    greedy = variant({"general.sampling.temp": 0.0})
    arguments = "run", greedy, "-p", "Hello", "-n", 16, "-s", 1
    assert cli(*arguments).out == model.chat(HELLO, max_tokens=16, temperature=0).text + "\n"
    sampled = model.chat(HELLO, max_tokens=16, seed=1).text + "\n"
    assert cli(*arguments, "--temp", 0.8).out == sampled


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--json-schema", '{"const":\n"a\\nb"}'),
        ("--grammar", 'root ::= q "a\\\\nb" q\n\nq ::= "\\""\n'),
        ("--regex", r'"a\\nb"'),
    ],
)
def test_the_answer_can_be_constrained(cli, path, tmp_path, option, text):
    assert cli("run", path, "-p", "a", option, text).json == "a\nb"
    if option != "--regex":
        (file := tmp_path / "saved").write_text(text, "utf-8-sig", newline="\r\n")
        assert cli("run", path, "-p", "a", "--raw", f"{option}-file", file).json == "a\nb"


def test_reasoning_goes_to_stderr(cli, path, variant):
    thinker = variant({"tokenizer.chat_template": "{{ messages[0].content }}<think>"})
    result = cli("run", thinker, "-p", "a", "-n", 2, "-l", "27+100")
    assert result.out == "\n"
    assert result.err.startswith("\\x1b\\x1b\n")
    assert cli("run", thinker, "-p", "a", "-n", 2, "-l", "120+100", "-rea", "off").out == "xx\n"


def test_no_tokens(cli, path):
    assert cli("run", path, "-p", "Hello", "-n", 0).out == "\n"


def test_says_when_the_context_ends_the_reply(cli, path):
    result = cli("run", path, "--raw", "-p", "Hello", "-c", 8, "--ignore-eos")
    assert "cut off by the context of 8 tokens" in result.err
    assert "reply: 7 tokens" in result.err


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"\x1b\x1b"), (False, "\x1b\x1b")])
def test_control_characters_do_not_reach_a_terminal(cli, path, monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert cli("run", path, "-p", "Hello", "-n", 2, "-l", "27+100").out == shown + "\n"


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there is a GPU")
def test_gpu_layers_are_refused_without_a_gpu(cli, path):
    assert "NVIDIA GPU" in cli("run", path, "-p", "a", "-ngl", 99).error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "the prompt is empty"),
        ("-f missing.txt", "missing.txt: No such file"),
        ("-p a --chat-template-file missing.jinja", "missing.jinja: No such file"),
        ("-p a -m other.gguf", "give it once"),
        ("-p a -n many", "valid integer"),
        ("-p a --top-p 2", "top_p must be"),
        ("-p a -c -1", "context must be"),
        ("-p a -c 4", "a context of 4"),
        ("-p a -l 15", "'15' is not like"),
        ("-p a -l 999+1", "from 0 to 319"),
        ("-p a --raw -sys b", "no system prompt"),
        ("-p a --raw -rea on", "--reasoning"),
        ("-p a -rea maybe", "'maybe' is not one of"),
        ("-p a -j {", "not valid JSON"),
        ("-p a -j {} -jf a.json", "not both"),
        ("-p a -j {} --regex a", "only one of"),
        ("-p a --regex (", "unclosed group"),
        ("-p a --grammar-file missing.gbnf", "missing.gbnf: No such file"),
        ("-p a --mirostat 2", "No such option: --mirostat"),
    ],
)
def test_refusals(cli, path, arguments, cause):
    result = cli("run", path, *arguments.split())
    assert cause in result.error
    assert result.out == ""
