import json
import random
import sys

import pytest

from prism.text import plain_reader
from tests.text.replies import BASE, QUESTION, SOURCES, SPEAKER, TOOLS, Reply, Speaker, read
from tests.text.vocabulary import CHATML, USER_DEFINED, with_tokens

ARGUMENTS = {"city": "12", "days": 2, "place": {"name": "a\n'é\"", "near": []}, "note": None}
JSON = json.dumps(ARGUMENTS)
WEATHER, GET = ("get_weather", ARGUMENTS), ("get", {})
PLACE = json.dumps(ARGUMENTS["place"])
OBJECT = f'{{"name": "get_weather", "arguments": {JSON}}}'
HERMES_GET = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'

CALLS = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "xml": "<tool_call>\n<function=get_weather>\n<parameter=city>\n12\n</parameter>\n"
    f"<parameter=days>\n2\n</parameter>\n<parameter=place>\n{PLACE}\n</parameter>\n"
    "<parameter=note>\nNone\n</parameter>\n</function>\n</tool_call>",
    "llama": f'{{"name": "get_weather", "parameters": {JSON}}}',
    "nemo": f"[TOOL_CALLS] [{OBJECT}]",
    "ministral": f"[TOOL_CALLS]get_weather[ARGS]{JSON}",
    "mistral-small": f"[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
    "gemma": '<|tool_call>call:get_weather{city:<|"|>12<|"|>,days:2,note:null,'
    'place:{name:<|"|>a\n\'é"<|"|>,near:[]}}<tool_call|>',
    "lfm2": "<|tool_call_start|>[get_weather(city='12', days=2, note=None, "
    f"place={ARGUMENTS['place']!r})]<|tool_call_end|>",
    "granite": f"<|tool_call|>[{OBJECT}]",
    "gpt-oss": f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{JSON}",
}
# Its tokens end one mark and start the next.
STRADDLING = Speaker(
    with_tokens(BASE, USER_DEFINED, "><", ">\n", "x<", "]<", "}[", ">x", " <|", "\n</")
)
MARKED_CALLS = [name for name in CALLS if name not in ("llama", "gpt-oss")]


def parts(dialect, text, stops=(), **options):
    turn = SPEAKER.turn(SOURCES.get(dialect, dialect), **{"tools": TOOLS} | options)
    return SPEAKER.read(turn, text, stops)


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (CHATML, "<think>a b</think>c"),
        ("hermes", "\n<think>\na b\n</think>\n\nc"),
        (CHATML + "<think>\n", "a b\n</think>\n\nc"),
        ("gemma", "<|channel>thought\na b\n<channel|>c"),
        ("ministral", "[THINK]a b[/THINK]c"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>a b<|end|>"
            "<|start|>assistant<|channel|>final<|message|>c",
        ),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_reasoning_is_split_from_the_answer(dialect, text, tools):
    assert parts(dialect, text, tools=tools) == Reply("c", "a b")
    assert parts(dialect, text[: text.index("a b") + 3], tools=tools) == Reply("", "a b")


@pytest.mark.parametrize(
    "text", ["a <think>b</think> c", " \n", "<thin", " a </think>\n", "<tool_"]
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_other_text_is_left_as_it_is(text, tools):
    assert parts("hermes", text, tools=tools) == Reply(text)


def test_a_continued_reply_goes_on_where_it_was():
    def continued(start, text):
        return parts("hermes", text, messages=[*QUESTION, {"role": "assistant", "content": start}])

    assert continued("<think>a", "b</think> c") == Reply("c", "b")
    assert continued("<think>a</think>b", " <think>c") == Reply(" <think>c")


def test_the_users_marks_do_not_open_reasoning():
    assert parts("hermes", "a", messages=[{"role": "user", "content": "<think>"}]) == Reply("a")


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_is_read(dialect):
    assert parts(dialect, CALLS[dialect]) == Reply(calls=[WEATHER])


@pytest.mark.parametrize("dialect", MARKED_CALLS)
def test_text_may_come_before_several_calls(dialect):
    text = f"Let me see.\n\n{CALLS[dialect]}\n{CALLS[dialect]}\n"
    assert parts(dialect, text) == Reply("Let me see.", calls=[WEATHER] * 2)
    assert parts(dialect, text, parallel_tool_calls=False) == Reply("Let me see.", calls=[WEATHER])


@pytest.mark.parametrize(
    ("dialect", "text", "calls"),
    [
        ("llama", '<|python_tag|>{"name": "get", "parameters": {}}; {"name": "get"}', [GET] * 2),
        ("lfm2", "<|tool_call_start|>[get(), get()]<|tool_call_end|>", [GET] * 2),
        ("nemo", f'[TOOL_CALLS][{OBJECT}, {{"name": "get", "arguments": "{{}}"}}]', [WEATHER, GET]),
        ("gpt-oss", " to=functions.get<|channel|>commentary json<|message|>{}", [GET]),
    ],
)
def test_other_spellings_of_calls(dialect, text, calls):
    assert parts(dialect, text) == Reply(calls=calls)


@pytest.mark.parametrize("dialect", [*MARKED_CALLS, "llama"])
def test_a_call_that_is_cut_off_stays_text(dialect):
    turn, text = SPEAKER.turn(SOURCES[dialect], tools=TOOLS), CALLS[dialect]
    for end in range(len(text)):
        assert read(turn, text[:end].encode()) == Reply(text[:end])


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_of_an_unknown_tool_stays_text(dialect):
    text = CALLS[dialect].replace("get_weather", "other")
    assert parts(dialect, text) == Reply(text)


@pytest.mark.parametrize(
    "arguments",
    ["[]", "{'a': 1}", '{"a": 1,}', '{"a": NaN}', '{"a": 1e999}', r'{"a": "\ud800"}', "[" * 5000],
)
def test_a_malformed_call_stays_text_and_spoils_no_other(arguments):
    text = f'<tool_call>{{"name": "get", "arguments": {arguments}}}</tool_call>'
    assert parts("hermes", text + HERMES_GET) == Reply(text, calls=[GET])


@pytest.mark.parametrize("options", [{"tools": None}, {"tool_choice": "none"}])
def test_a_call_is_text_where_none_may_be_made(options):
    assert parts("hermes", HERMES_GET, **options) == Reply(HERMES_GET)


def test_a_call_within_reasoning_is_reasoning():
    assert parts("hermes", f"<think>{HERMES_GET}</think>a") == Reply("a", HERMES_GET)


def test_an_argument_may_hold_the_closing_mark():
    text = '<tool_call>{"name": "get", "arguments": {"a": "</tool_call>"}}</tool_call>'
    assert parts("hermes", text + HERMES_GET) == Reply(calls=[("get", {"a": "</tool_call>"}), GET])


def test_parts_come_as_soon_as_they_are_known():
    reader = SPEAKER.turn(SOURCES["hermes"], tools=TOOLS).reader([])

    def last(text):
        return [reader.push(token) for token in SPEAKER.tokens(text)][-1]

    assert last("<think>a").reasoning == "a"
    assert last("</think>b").text == "b"
    (call,) = last(HERMES_GET).tool_calls
    assert len(call.id) == 9
    assert call.id.isalnum()


def test_stop_strings_apply_to_the_text_only():
    text = f"<think>get</think>a{HERMES_GET}b get c{HERMES_GET}"
    assert parts("hermes", text, stops=["get"]) == Reply("ab ", "get", [GET])


def test_a_plain_reader_knows_only_stop_strings():
    reader = plain_reader(SPEAKER.tokenizer, ["b c"])
    texts = [reader.push(token).text for token in SPEAKER.tokens("<think>ab c")]
    assert ("".join(texts) + reader.finish().text, reader.stopped) == ("<think>a", True)


@pytest.mark.parametrize("dialect", CALLS)
def test_any_text_is_read_alike_however_it_is_split(dialect):
    generator, call = random.Random(dialect), CALLS[dialect]
    turn = STRADDLING.turn(SOURCES[dialect], tools=TOOLS)
    marks = "<think> </think> [THINK] <|channel>thought <channel|> <|end|> <|message|> analysis é x"
    for _ in range(60):
        cut = generator.randrange(len(call))
        words = [*marks.split(), " ", "\n", call, call, call[:cut], call[cut:]]
        text = "".join(generator.choices(words, k=generator.randrange(7)))
        reply = STRADDLING.read(turn, text, generator.choice([[], [], ["x\n", "é"]]))
        assert all(name == "get_weather" for name, _ in reply.calls)


@pytest.mark.parametrize(
    "unit",
    [" ", "<tool_call>", "<tool_call></tool_call>", "<tool_call><function=get><parameter=a>"],
)
def test_work_grows_in_step_with_the_reply(unit):
    def calls_made(count):
        turn, tokens, events = SPEAKER.turn(SOURCES["xml"], tools=TOOLS), SPEAKER.tokens(unit), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            reply = read(turn, tokens * count)
        finally:
            sys.setprofile(None)
        assert reply == Reply(unit * count)
        return len(events)

    assert calls_made(200) < 4.2 * calls_made(50)


ODD_VALUES = [
    *("NaN", "1e999", "-", "1j", "0x1", "9" * 5000, "[" * 2000, "[" * 150 + "]" * 150, "-" * 2000),
    *(r'"\ud800"', r"'\N{x}'", "b'a'", "{1: 2}", "{[]: 2}", "{1}", "()", "...", "\0", "\\", ""),
    *('"', "'", '<|"|>', ",", ":", "=", "{", "}", "]", ")", "null", "\n</parameter>", "2.5"),
]


@pytest.mark.parametrize("dialect", CALLS)
def test_a_damaged_call_is_valid_json_or_stays_text(dialect):
    generator, call, kinds = random.Random(dialect), CALLS[dialect], set()
    turn = SPEAKER.turn(SOURCES[dialect], tools=TOOLS)
    for value in ODD_VALUES:
        start = generator.randrange(call.index("get_weather") + len("get_weather "), len(call))
        for at, length in (call.rindex("2"), 1), (start, generator.randrange(4)):
            text = call[:at] + value + call[at + length :]
            reply = read(turn, SPEAKER.tokens(text))
            kinds.add(bool(reply.calls))
            for _, arguments in reply.calls:
                json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
                assert isinstance(arguments, dict)
            assert reply.calls or reply.text in (text, text.partition("<|message|>")[2])
    assert kinds == {False, True}
