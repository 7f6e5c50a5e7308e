import json
from functools import partial

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.scripted import ANSWER, choose

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CITIES = [{"city": "Tromsø"}, {"city": "Lima"}]


@pytest.fixture
def chat(server):
    return partial(server.client.chat.completions.create, model="any", messages=HELLO)


@pytest.fixture
def recite(scripted):
    return partial(scripted.client.chat.completions.create, model="any", messages=HELLO)


def joined(chunks, field="content", index=0):
    choices = [x for chunk in chunks for x in chunk.choices if x.index == index]
    return "".join(getattr(choice.delta, field, None) or "" for choice in choices)


def test_a_reply_is_the_models_own(server, model):
    options = {"seed": 0, "max_tokens": 20, "temperature": 1.5, "top_k": 9, "presence_penalty": 1}
    body = server.http.post("/v1/chat/completions", json={"messages": HELLO, **options}).json()
    reply, expected = ChatCompletion.model_validate(body), model.chat(HELLO, **options)
    assert reply.model == "tiny.gguf"
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == expected.finish_reason
    counts = expected.usage.prompt_tokens, len(expected.tokens)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    assert reply.usage.total_tokens == sum(counts)


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_shape_of_a_stream(server, model, include_usage):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": include_usage}}
    response = server.http.post(
        "/v1/chat/completions", json={"messages": HELLO} | options | streaming
    )
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(x.removeprefix("data: ")) for x in events]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 30)
    assert all(chunk.usage is None for chunk in chunks)
    choices, nothing = [chunk.choices[0] for chunk in chunks], [None] * (len(chunks) - 1)
    assert [choice.delta.role for choice in choices] == ["assistant", *nothing]
    assert [choice.finish_reason for choice in choices] == [*nothing, "length"]
    assert joined(chunks) == model.chat(HELLO, **options).text


def test_each_choice_has_its_own_seed(chat, model):
    expected = [model.chat(HELLO, seed=seed, max_tokens=12) for seed in (5, 6, 7)]
    reply = chat(n=3, seed=5, max_tokens=12)
    assert [(x.index, x.message.content) for x in reply.choices] == [
        (index, x.text) for index, x in enumerate(expected)
    ]
    assert reply.usage.prompt_tokens == model.count_tokens(HELLO)
    assert reply.usage.completion_tokens == sum(len(x.tokens) for x in expected)
    chunks = list(chat(n=3, seed=5, max_tokens=12, stream=True))
    assert [joined(chunks, index=index) for index in range(3)] == [x.text for x in expected]


def test_only_a_missing_seed_or_minus_one_is_random(chat):
    def texts(**options):
        replies = [
            chat(n=2, max_tokens=24, extra_body=options | {"ignore_eos": True}) for _ in "ab"
        ]
        return {choice.message.content for reply in replies for choice in reply.choices}

    assert [len(texts(seed=seed)) for seed in (None, -1, -2, 0)] == [4, 4, 2, 2]


def test_newer_names_nulls_and_unknown_fields(chat):
    nulls = dict.fromkeys(
        ["temperature", "stop", "n", "tools", "logprobs", "response_format", "stream", "audio"]
    )
    reply = chat(
        max_tokens=9, max_completion_tokens=3.0, logit_bias={"97": 100}, extra_body=nulls | {"x": 1}
    )
    assert reply.choices[0].message.content == "aaa"
    (choice,) = chat(max_tokens=9, logit_bias={"97": 100}, stop="aa").choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_usage_after_a_cache_hit(chat, model):
    messages = [{"role": "user", "content": "A long question. " * 30}]
    first, second = (chat(messages=messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens == second.prompt_tokens == model.count_tokens(messages)
    assert first.prompt_tokens_details.cached_tokens < 10
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens - 1


def test_logprobs_follow_the_logits(chat, model):
    options = {"seed": 2, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    content = chat(**options).choices[0].logprobs.content
    prompt = model.tokenize("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    tokens = model.chat(HELLO, seed=2, max_tokens=6).tokens
    logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1].astype(np.float64)
    rows = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for entry, token, row in zip(content, tokens, rows, strict=True):
        assert bytes(entry.bytes) == model.tokenizer.piece(token)
        assert entry.logprob == pytest.approx(row[token], abs=1e-5)
        best = sorted(row, reverse=True)[:3]
        assert [x.logprob for x in entry.top_logprobs] == pytest.approx(best, abs=1e-5)
    streamed = [chunk.choices[0].logprobs for chunk in chat(stream=True, **options)]
    assert [entry for part in streamed if part for entry in part.content] == content


def test_response_formats(chat):
    schema = {
        "type": "object",
        "properties": {"size": {"enum": ["S", "L"]}},
        "required": ["size"],
        "additionalProperties": False,
    }
    for body in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"response_format": {"type": "json_object", "schema": schema}},
        {"response_format": {"type": "json_object"}, "json_schema": schema},
        {"response_format": {"type": "text"}, "json_schema": schema},
    ):
        text = chat(extra_body=body, seed=0, max_tokens=200).choices[0].message.content
        assert json.loads(text) in ({"size": "S"}, {"size": "L"})
    closing = {str(ord("}")): 100}
    reply = chat(response_format={"type": "json_object"}, logit_bias=closing, max_tokens=50)
    assert json.loads(reply.choices[0].message.content) == {}


def test_reasoning_is_kept_apart(recite):
    message = recite().choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", ANSWER)
    chunks = list(recite(stream=True))
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == ("Let me see.", ANSWER)


def test_reasoning_effort_and_variables_reach_the_template(recite):
    def length(**options):
        return recite(max_tokens=0, **options).usage.prompt_tokens

    assert length(reasoning_effort="none") > length(reasoning_effort="minimal") == length()
    assert length(extra_body={"chat_template_kwargs": {"add_generation_prompt": False}}) < length()


def test_tool_calls_and_their_results(recite):
    (choice,) = recite(tools=WEATHER, logit_bias=choose("calls")).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [json.loads(call.function.arguments) for call in calls] == CITIES
    results = [{"role": "tool", "tool_call_id": call.id, "content": "cold"} for call in calls]
    reply = recite(messages=[*HELLO, choice.message, *results], tools=WEATHER)
    assert reply.choices[0].message.content == ANSWER
    one = recite(tools=WEATHER, logit_bias=choose("calls"), parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1
    none = recite(tools=WEATHER, logit_bias=choose("calls"), tool_choice="none")
    assert none.choices[0].message.tool_calls is None


def test_only_the_allowed_tools_are_called(chat, recite):
    def allowing(mode, name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    tools = [*WEATHER, {"type": "function", "function": {"name": "clock"}}]
    for name, reason in (("weather", "tool_calls"), ("clock", "stop")):
        (choice,) = recite(logit_bias=choose("calls"), **allowing("auto", name)).choices
        assert choice.finish_reason == reason
    options = {"seed": 0, "max_tokens": 200, "parallel_tool_calls": False}
    (choice,) = chat(**options, **allowing("required", "clock")).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["clock"]


def test_a_refusal_in_the_history_is_text(chat):
    def reply(**fields):
        messages = [*HELLO, {"role": "assistant", **fields}, *HELLO]
        return chat(messages=messages, max_tokens=1, logprobs=True, seed=0).choices

    part = {"type": "refusal", "refusal": "No."}
    assert reply(content=None, refusal="No.") == reply(content=[part]) == reply(content="No.")


def test_two_streamed_tool_calls(recite):
    chunks = list(recite(tools=WEATHER, logit_bias=choose("calls"), stream=True))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    heads = [(call.index, call.type, call.function.name) for call in calls]
    assert heads == [(0, "function", "weather"), (1, "function", "weather")]
    assert len({call.id for call in calls} - {None}) == 2
    assert [json.loads(call.function.arguments) for call in calls] == CITIES
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == ("", "tool_calls")


def test_a_call_that_is_cut_off_stays_text(recite):
    (choice,) = recite(tools=WEATHER, logit_bias=choose("calls"), max_tokens=2).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("<tool_call>")
