"""Schemas, tools and reasoning through the public interface, on a model with random weights."""

import json
import re
import weakref
from typing import Annotated, Literal

import llguidance
import pytest
from pydantic import BaseModel, Field

import prism
from prism.engine.scheduler import MAX_RUNNING
from tests.tiny import tiny_model, write_model

QUESTION = [{"role": "user", "content": "Hello"}]
THINKER = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"


class Order(BaseModel):
    dish: Literal["soup", "salad"]
    count: Annotated[int, Field(ge=1, le=99)]
    note: Annotated[str, Field(max_length=5)]


TOOLS = [{"type": "function", "function": {"name": "f", "parameters": Order.model_json_schema()}}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("structured") / "tiny.gguf", *tiny_model())


@pytest.fixture(scope="module")
def model(path):
    with prism.load(path, context=2048) as model:
        yield model


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_holds_at_any_temperature_with_or_without_drafts(model, seed):
    options = {"schema": Order, "seed": seed, "temperature": seed}
    reply = model.chat(QUESTION, **options)
    assert reply.finish_reason == "stop"
    assert Order.model_validate_json(reply.text, extra="forbid")
    assert model.chat(QUESTION, draft=0, cache=False, **options).tokens == reply.tokens


def test_each_prompt_of_a_batch_has_its_own_place_in_the_grammar(model):
    prompts, options = ["a", "Hello world", "b"], {"regex": "[a-z]{2,9}-[0-9]{3}", "seed": 1}
    texts = [completion.text for completion in model.generate(prompts, **options)]
    assert all(re.fullmatch(options["regex"], text) for text in texts)
    assert texts == [model.generate(prompt, **options).text for prompt in prompts]


def test_a_long_batch_holds_a_compiled_grammar_only_for_the_prompts_that_run(model, monkeypatch):
    alive, counts, real = weakref.WeakSet(), [], llguidance.LLMatcher

    class Counted:
        def __init__(self, *arguments, **keywords):
            self.real = real(*arguments, **keywords)
            alive.add(self)
            counts.append(len(alive))

        def __getattr__(self, name):
            return getattr(self.real, name)

    monkeypatch.setattr(llguidance, "LLMatcher", Counted)
    replies = model.generate(["a"] * 50, regex="[0-9]{3}")
    assert all(re.fullmatch("[0-9]{3}", reply.text) for reply in replies)
    assert len(counts) == 50
    assert max(counts) <= MAX_RUNNING


def test_a_reply_that_is_cut_short_says_so(model):
    reply = model.chat(QUESTION, schema=Order, max_tokens=3)
    assert reply.finish_reason == "length"
    assert len(reply.tokens) == 3


def test_a_bad_grammar_is_refused_before_the_stream_starts(model):
    with pytest.raises(prism.RequestError, match="uniqueItems"):
        model.stream("a", schema={"type": "array", "uniqueItems": True})


def test_a_forced_call_is_the_same_streamed_and_can_be_answered(model):
    options = {"tools": TOOLS, "tool_choice": "f", "seed": 0}
    reply = model.chat(QUESTION, **options)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "f")
    assert Order.model_validate_json(json.dumps(call.arguments))
    streamed = prism.Completion.join(model.chat(QUESTION, stream=True, **options))
    assert streamed.message == reply.message

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    later = model.chat([*QUESTION, reply.message, result], **options)
    assert later.usage.prompt_tokens > reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert later.tool_calls[0].id != call.id


def test_reasoning_is_apart_from_the_answer(path):
    options = {"max_tokens": 3, "logit_bias": {ord("x"): 100}}
    with prism.load(path, chat_template=THINKER) as model:
        thinking = model.chat(QUESTION, **options)
        direct = model.chat(QUESTION, reasoning=False, **options)
    assert (thinking.reasoning, thinking.text) == ("xxx", "")
    assert (direct.reasoning, direct.text) == ("", "xxx")
