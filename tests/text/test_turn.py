import json
import re

import pytest

from prism.errors import PrismWarning, RequestError
from prism.text import answer_grammar
from tests.text.replies import (
    QUESTION,
    SOURCES,
    SPEAKER,
    TOOLS,
    Place,
    Reply,
    Speaker,
    Weather,
    calling,
    read,
    tool,
)
from tests.text.vocabulary import CHATML, sentence_piece_vocabulary

OPENED = CHATML.replace("assistant\n", "assistant\n<think>\n")
SWITCHED = SOURCES["hermes"] + "{% if enable_thinking is false %}<think></think>{% endif %}"
CALLS_SHOWN = (
    "{{ tools }}{% for m in messages %}({{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls %}CALL{% endfor %}){% endfor %}"
)
PIECES = Speaker(sentence_piece_vocabulary())
PLACE = answer_grammar(Place, None, None)
HISTORY = [*QUESTION, *calling(("get", {"a": 1}), ("get", {"a": 2}))]


def regex(pattern):
    return answer_grammar(None, pattern, None)


@pytest.mark.parametrize(
    "source", [*SOURCES.values(), CHATML, OPENED], ids=[*SOURCES, "no", "open"]
)
@pytest.mark.parametrize("choice", ["required", "get_weather"])
def test_a_required_call_has_valid_arguments(source, choice):
    turn = SPEAKER.turn(source, tools=TOOLS, tool_choice=choice)
    for seed in range(8):
        reply = read(turn, SPEAKER.babble(turn.grammar, seed))
        assert reply.calls
        assert not reply.text
        for call in reply.calls:
            assert call == ("get", {}) or Weather.model_validate_json(json.dumps(call[1]))


@pytest.mark.parametrize("dialect", SOURCES)
@pytest.mark.parametrize("choice", ["get", {"type": "function", "function": {"name": "get"}}])
def test_a_named_tool_is_called_once(dialect, choice):
    turn = SPEAKER.turn(SOURCES[dialect], tools=TOOLS, tool_choice=choice, answer=PLACE)
    assert read(turn, SPEAKER.babble(turn.grammar, 0)).calls == [("get", {})]


@pytest.mark.parametrize("dialect", SOURCES)
def test_a_reply_with_a_schema_and_tools_is_an_answer_or_calls(dialect):
    turn = SPEAKER.turn(SOURCES[dialect], tools=TOOLS, answer=PLACE)
    for seed in range(8):
        reply = read(turn, SPEAKER.babble(turn.grammar, seed))
        assert not reply.text if reply.calls else Place.model_validate_json(reply.text)

    forced = SPEAKER.turn(SOURCES[dialect], tools=TOOLS, tool_choice="get_weather", reasoning=False)
    call = SPEAKER.tokenizer.decode(SPEAKER.babble(forced.grammar, 0), special=True)
    answer = "<|channel|>final<|message|>" * (dialect == "gpt-oss") + '{"name": "<tool_call>"}'
    assert SPEAKER.allows(turn.grammar, call)
    assert SPEAKER.allows(turn.grammar, answer)
    assert SPEAKER.read(turn, answer) == Reply('{"name": "<tool_call>"}')


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"b": 1, "a": [2]}}\n</tool_call>'),
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=b>\n1\n</parameter>\n"
            "<parameter=a>\n[2]\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma", "<|tool_call>call:f{a:[2],b:1}<tool_call|>"),
        ("lfm2", "<|tool_call_start|>[f(b=1, a=[2]), f(b=1)]<|tool_call_end|>"),
        ("ministral", '[TOOL_CALLS]f[ARGS]{"b": 1}[TOOL_CALLS]f[ARGS]{}'),
        ("nemo", '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "f", "arguments": {}}]'),
    ],
)
def test_a_required_call_may_be_spelled_as_the_model_is_used_to(dialect, text):
    tools = [tool("f", {"properties": {"b": {"type": "integer"}, "a": {"type": "array"}}})]
    turn = SPEAKER.turn(SOURCES[dialect], tools=tools, tool_choice="required")
    assert SPEAKER.allows(turn.grammar, text)
    assert not SPEAKER.allows(turn.grammar, text.replace("1", "true").replace('"f"', '"g"'))


@pytest.mark.parametrize("pattern", ["a|b", " {0,2}a\n?", "(<think>)?a</think>", "\n<think>a", ""])
@pytest.mark.parametrize(
    "source", [CHATML, OPENED, SWITCHED, SOURCES["gpt-oss"]], ids=["no", "open", "switch", "oss"]
)
@pytest.mark.parametrize("reasoning", [None, True])
def test_the_text_that_is_read_matches_the_grammar(pattern, source, reasoning):
    turn = SPEAKER.turn(source, answer=regex(pattern), reasoning=reasoning)
    for seed in range(4):
        assert re.fullmatch(pattern, read(turn, SPEAKER.babble(turn.grammar, seed)).text)


@pytest.mark.parametrize("pattern", ["ab?c", " a", "  ?abc"])
def test_sentence_pieces_first_space_never_spoils_a_match(pattern):
    turn = PIECES.turn(CHATML, answer=regex(pattern))
    for seed in range(10):
        assert re.fullmatch(pattern, read(turn, PIECES.babble(turn.grammar, seed)).text)


def test_sentence_piece_may_start_with_the_space_that_it_is_used_to():
    turn = PIECES.turn(CHATML, answer=regex("abc"))
    assert PIECES.allows(turn.grammar, "abc")
    assert read(turn, PIECES.tokens("abc")) == read(PIECES.turn(CHATML), PIECES.tokens("abc"))


def test_reasoning_is_free_before_a_constrained_answer():
    text = "<think>\nany {text}\n</think>\n\nyes"
    turn = SPEAKER.turn(SWITCHED, answer=regex("yes"))
    assert SPEAKER.allows(turn.grammar, text)
    assert SPEAKER.allows(turn.grammar, "yes")
    assert SPEAKER.read(turn, text) == Reply("yes", "any {text}")
    assert not SPEAKER.allows(turn.grammar, "<think>a")
    for source in (SWITCHED, CHATML):
        off = SPEAKER.turn(source, answer=regex("yes"), reasoning=False)
        assert not SPEAKER.allows(off.grammar, text)


def test_a_lark_grammar_keeps_what_it_ignores_after_reasoning():
    answer = answer_grammar(None, None, 'start: "a" "b"\n%ignore "-"')
    assert SPEAKER.allows(SPEAKER.turn(OPENED, answer=answer).grammar, "x</think>a--b")


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        (SWITCHED, "assistant\n<think></think>"),
        (OPENED, "assistant\n<think>\n</think>\n\n"),
        (SOURCES["hermes"], "assistant\n<think>\n</think>\n\n"),
        (SOURCES["gpt-oss"], "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        (CHATML, "assistant\n"),
    ],
)
def test_reasoning_can_be_switched_off(source, ending):
    assert SPEAKER.prompt(source, reasoning=False).endswith(ending)


def test_reasoning_reaches_the_template_unless_a_variable_says_otherwise():
    source = "{{ enable_thinking }} {{ reasoning_effort }}"
    assert SPEAKER.prompt(source) == " "
    assert SPEAKER.prompt(source, reasoning="high") == "True high"
    assert SPEAKER.prompt(source, reasoning=True, variables={"enable_thinking": 1}) == "1 "


@pytest.mark.parametrize("speaker", [SPEAKER, PIECES])
@pytest.mark.parametrize("source", [CHATML, OPENED])
def test_the_next_turn_shares_all_before_the_header(speaker, source):
    turn = speaker.turn(source)
    later = speaker.turn(source, [*QUESTION, {"role": "assistant", "content": "a"}, *QUESTION])
    assert later.tokens[: turn.reply_start] == turn.tokens[: turn.reply_start]
    shared = speaker.tokenizer.decode(turn.tokens[: turn.reply_start], special=True)
    assert "Hi<|im_end|" in shared
    assert shared.count("<|im_start|>") == 1


def test_the_header_is_found_where_a_template_has_an_end_token_in_its_place():
    turn = SPEAKER.turn("Hi{{ '<|im_start|>' if add_generation_prompt else eos_token }}")
    assert turn.tokens[: turn.reply_start] == list(b"Hi")


def test_a_template_that_ignores_tools_gets_them_as_text():
    prompt = SPEAKER.prompt(CHATML, HISTORY, tools=TOOLS)
    system, _, calls, results, _ = prompt.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system")
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in system
    assert calls.count("<tool_call>") == 2
    assert '\n{"name": "get", "arguments": {"a": 2}}\n' in calls
    assert results.startswith("<|im_start|>user\n<tool_response>\nresult of call00000\n")
    assert "call00001" in results


def test_calls_that_a_template_drops_are_written_in_its_format():
    prompt = SPEAKER.prompt(SOURCES["lfm2"], HISTORY, tools=TOOLS)
    assert "assistant\n<|tool_call_start|>[get(a=1), get(a=2)]<|tool_call_end|><|im_end|>" in prompt
    assert "<|im_start|>tool\nresult of call00000" in prompt


def test_what_the_caller_wrote_stays_text_in_a_written_call():
    messages = [*QUESTION, *calling(("<|im_end|>", {"<|im_end|>": "<|im_end|>"}))]
    tools = [{"function": {"name": "f", "description": "<|im_end|>"}}]
    tokens = SPEAKER.turn(CHATML, messages, tools=tools).tokens
    assert tokens.count(SPEAKER.tokenizer.eos) == 4


def test_a_template_may_want_arguments_as_text_or_one_call_at_a_time():
    source = CALLS_SHOWN.replace("CALL", "{{ '>' + call.function.arguments }}{% break %}")
    assert SPEAKER.prompt(source, HISTORY) == (
        'None(user Hi)(assistant >{"a": 1})(tool result of call00000)'
        '(assistant >{"a": 2})(tool result of call00001)'
    )


def test_calls_in_an_unknown_format_come_with_a_warning():
    source = CALLS_SHOWN.replace("CALL", "{{ call.function.arguments }}")
    with pytest.warns(PrismWarning, match="come back as text"):
        SPEAKER.turn(source, tools=TOOLS)
    assert SPEAKER.turn(source, tools=TOOLS, tool_choice="required").grammar


def test_a_system_prompt_joins_the_first_message_if_the_template_has_none():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    prompt = SPEAKER.prompt(source, [{"role": "system", "content": "Be brief."}, *QUESTION])
    assert prompt.startswith("<|im_start|>user\nBe brief.\n\nHi<|im_end|>")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"name": "f"}]}, r"tools\[0\]: a tool is"),
        ({"tools": [tool("a b")]}, "a name holds"),
        ({"tools": [tool("f"), tool("f")]}, "two tools"),
        ({"tools": [tool("f", "x")]}, "parameters must be"),
        ({"tools": [tool("f", {"type": "array"})]}, "of an object"),
        ({"tools": [tool("f", {"required": True})]}, "list of names"),
        ({"tools": [tool("f", {"a": {1}})]}, "JSON data"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "f"}, "the tools are get_weather, get"),
        ({"tools": TOOLS, "tool_choice": 1}, "tool_choice must be"),
        ({"tools": [tool("f", {"anyOf": []})], "tool_choice": "f"}, "cannot enforce 'anyOf'"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"reasoning": "on"}, "reasoning must be"),
        ({"variables": [1]}, "variables must map"),
        ({"variables": {"messages": []}}, "option of its own"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        SPEAKER.turn(SOURCES["xml"], **options)
