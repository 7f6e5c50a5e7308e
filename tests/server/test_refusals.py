import json
import socket

import openai
import pytest
from openai.types.shared import ErrorObject

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
ANY_JSON = {"type": "json_schema", "json_schema": {"schema": {}}}
LIMIT = 8 << 20


def message(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    return ErrorObject.model_validate(response.json()["error"]).message


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "Hello"}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": "1"}, "max_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"n": 0}, "n: "),
        (CHAT, {"n": True}, "n: "),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"stop": ["a"] * 65}, "at most 64"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"320": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"json_schema": {"type": "thing"}}, "schema"),
        (CHAT, {"json_schema": {"const": 1}, "response_format": ANY_JSON}, "only one"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"modalities": ["audio"]}, "modalities is not supported"),
        (TEXT, {}, "prompt"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": ["a", 5]}, "prompt"),
        (TEXT, {"prompt": [5, "a"]}, "prompt"),
        (TEXT, {"prompt": [[[5]]]}, "prompt"),
        (TEXT, {"prompt": [320]}, "token id"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, "at most 16"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (TEXT, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
        (EMBED, {"input": 5}, "input"),
        (EMBED, {"input": []}, "empty"),
        (EMBED, {"input": "a", "dimensions": 8}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/tokenize", {"content": 5}, "content"),
        ("/detokenize", {"tokens": [320]}, "320"),
    ],
)
def test_a_bad_request_gets_400_before_any_stream(server, url, body, cause):
    for stream in (False, True):
        assert cause in message(server.http.post(url, json=HELLO | body | {"stream": stream}), 400)


@pytest.mark.parametrize(
    "content", [b"", b'{"messages": [', b"[]", b'{"temperature": NaN}', b'"\xff"', b'"\\ud800"']
)
def test_broken_json(server, content):
    assert "JSON" in message(server.http.post(CHAT, content=content), 400)


@pytest.mark.parametrize(("length", "count"), [(2000, "has 2"), (4_000_000, "has about")])
def test_a_prompt_longer_than_the_context(scripted, length, count):
    messages = [{"role": "user", "content": "x" * length}]
    with pytest.raises(openai.BadRequestError, match=f"{count}.*1024") as refusal:
        scripted.client.chat.completions.create(model="any", messages=messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_the_limit_on_nesting(server):
    def nested(levels):
        deep = {"chat_template_kwargs": {"x": "DEEP"}}
        body = json.dumps(HELLO | deep).replace('"DEEP"', "[" * levels + "1" + "]" * levels)
        return server.http.post(CHAT, content=body)

    assert nested(198).status_code == 200
    for levels in (199, 100_000):
        assert "200 levels" in message(nested(levels), 400)


def test_the_limit_on_size(server):
    body = b"\xef\xbb\xbf" + json.dumps(HELLO).encode()
    assert server.http.post(CHAT, content=body.ljust(LIMIT)).status_code == 200
    assert "8 MiB" in message(server.http.post(CHAT, content=body.ljust(LIMIT + 1)), 413)
    assert "8 MiB" in message(server.http.post(CHAT, content=iter([body, b" " * LIMIT])), 413)
    with socket.create_connection(("127.0.0.1", server.port)) as unsent:
        unsent.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**12}\r\n\r\n".encode()
        )
        assert unsent.recv(12) == b"HTTP/1.1 413"


def test_unknown_paths_and_methods(server):
    assert "/v1/responses" in message(server.http.post("/v1/responses", json={}), 404)
    assert "GET" in message(server.http.get(CHAT), 405)


def test_a_failure_after_the_header_is_an_event(server):
    banned = {str(token): -1e308 * 10 for token in range(320)}
    body = json.dumps(HELLO | {"logit_bias": banned, "stream": True}).replace("Infinity", "1e999")
    event = server.http.post(CHAT, content=body).text.strip().removeprefix("data: ")
    assert "every token" in json.loads(event)["error"]["message"]
