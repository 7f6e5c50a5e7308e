"""The templates that come with llama.cpp, if its source is here."""

import os
from pathlib import Path

import pytest

from prism.text import ChatTemplate
from tests.text.replies import QUESTION, SPEAKER, calling, tool

PEER = Path(os.environ.get("LLAMA_CPP", Path.home() / ".cache/prism-peer/src/vendor/llama.cpp"))
# Speech models' templates call functions that only llama.cpp has, and hold no conversation.
PATHS = [x for x in sorted(PEER.glob("models/templates/*.jinja")) if not x.stem.endswith("-tts")]
READABLE = (
    *("Qwen-", "Qwen3-Coder", "Qwen3.5", "Nous", "meta-llama", "Mistral", "mistralai"),
    *("unsloth-mistral", "google-gemma-4", "LFM", "openai", "ibm-granite", "NVIDIA-Nemotron-3"),
)
FIELDS = {"city": "string", "days": "integer", "exact": "boolean", "place": "object"}
SCHEMA = {"properties": {key: {"type": kind, "description": key} for key, kind in FIELDS.items()}}
SCHEMA["properties"]["place"]["additionalProperties"] = {"type": "string"}
TOOLS = [tool("get_weather", {"type": "object", **SCHEMA, "required": ["city"]})]
CALLS = [
    ("get_weather", {"city": "São Paulo", "days": 2, "exact": True, "place": {"a": "b"}}),
    ("get_weather", {"city": "12"}),
]

pytestmark = [
    pytest.mark.skipif(not PATHS, reason="llama.cpp's templates are not here"),
    pytest.mark.filterwarnings("ignore::prism.PrismWarning"),
]


def prompter(path):
    template = ChatTemplate(SPEAKER.metadata, SPEAKER.tokenizer, path.read_text())

    def prompt(messages, **options):
        turn = template.turn(messages, **options)
        return turn, SPEAKER.tokenizer.decode(turn.tokens, special=True)

    return prompt


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_every_template_shows_a_whole_conversation(path):
    prompt, roles = prompter(path), ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"text{index}"} for index, role in enumerate(roles)]
    assert all(message["content"] in prompt(messages)[1] for message in messages)

    calls = [("get_weather", {"city": city}) for city in ("Rome", "Oslo")]
    history = calling(*calls, content="Wait.", reasoning_content="Hm.")
    _, text = prompt([*QUESTION, *history], tools=TOOLS)
    assert all(word in text for word in ("days", "Rome", "Oslo", "of call00000", "of call00001"))


@pytest.mark.parametrize(
    "path", [x for x in PATHS if x.stem.startswith(READABLE)], ids=lambda x: x.stem
)
def test_the_calls_that_a_template_writes_are_read_back(path):
    prompt, options = prompter(path), {"tools": TOOLS, "reasoning": True}
    calls = CALLS[:1] if path.stem.startswith(("meta-llama", "openai")) else CALLS
    turn, before = prompt(QUESTION, **options)
    _, after = prompt([*QUESTION, *calling(*calls, reasoning_content="Hm.")], **options)
    written = after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071
    if "Hm." not in written and before.rstrip().endswith("<think>"):
        written = "</think>" + after.rpartition("Hi")[2].partition("assistant\n")[2]
    for end in ("<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<|end_of_text|>"):
        written = written.partition(end)[0]
    assert SPEAKER.read(turn, written) == ("", "Hm." if "Hm." in written else "", calls)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
        "LFM2.5-8B-A1B",
    ],
)
def test_reasoning_and_text_before_a_call_are_kept_until_the_answer(name):
    prompt = prompter(PEER / f"models/templates/{name}.jinja")
    history = calling(CALLS[1], content="Wait.", reasoning_content="Hm.")
    _, text = prompt([*QUESTION, *history], tools=TOOLS)
    assert text.index("Hm.") < text.index("Wait.") < text.index("result of")
