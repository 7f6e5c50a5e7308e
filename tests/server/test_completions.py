"""The endpoints beside chat."""

import base64
from functools import partial

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

import prism
from prism.protocol.choices import Prompt
from tests.text.vocabulary import configured, sentence_piece_vocabulary
from tests.tiny import tiny_model, write_model


@pytest.fixture
def complete(server):
    return partial(server.client.completions.create, model="any")


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("Hi", ["Hi"]), ([5, 6], [[5, 6]]), (["a", "b"], ["a", "b"]), ([[5], [6]], [[5], [6]])],
)
def test_every_form_of_prompt(complete, model, prompt, prompts):
    expected = [model.generate(x, seed=seed, max_tokens=16) for x in prompts for seed in (3, 4)]
    reply = complete(prompt=prompt, seed=3, n=2, best_of=2)
    assert [(x.index, x.text) for x in reply.choices] == list(enumerate(x.text for x in expected))
    assert reply.usage.prompt_tokens == sum(x.usage.prompt_tokens for x in expected[::2])
    texts = [""] * len(expected)
    for chunk in complete(prompt=prompt, seed=3, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [x.text for x in expected]


@pytest.mark.parametrize("bias", [{}, {"319": 100}], ids=["goes on", "ends at once"])
def test_scoring_as_lm_eval_does_it(complete, model, bias):
    context = model.tokenize("Hello world")
    greedy = model.generate(context, max_tokens=4, temperature=0).tokens
    prompts = [context + greedy, [*context, 200, 201, 97]]
    options = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True, "logit_bias": bias}
    choices = complete(prompt=prompts, **options).choices
    for choice, tokens, is_greedy in zip(choices, prompts, [True, False], strict=True):
        scores = choice.logprobs.token_logprobs[len(context) : -1]
        tops = choice.logprobs.top_logprobs[len(context) : -1]
        logits = model.logits(tokens).astype(np.float64)
        rows = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        expected = [rows[i - 1, tokens[i]] for i in range(len(context), len(tokens))]
        assert scores == pytest.approx(expected, abs=1e-5)
        assert (scores == [max(top.values()) for top in tops]) == is_greedy


def test_echo_gives_each_token_its_place(complete):
    options = {"prompt": "Hello ñ world", "echo": True, "logprobs": 0, "logit_bias": {"97": 100}}
    (choice,) = complete(max_tokens=2, **options).choices
    assert choice.text == "Hello ñ worldaa"
    logprobs = choice.logprobs
    assert logprobs.tokens == ["Hello", " ", "bytes:\\xc3", "bytes:\\xb1", " world", "a", "a"]
    assert logprobs.text_offset == [0, 5, 6, 6, 7, 13, 14]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.top_logprobs[1] == {" ": logprobs.token_logprobs[1]}

    parts = [chunk.choices[0] for chunk in complete(max_tokens=2, stream=True, **options)]
    assert "".join(part.text for part in parts) == choice.text
    for field, values in logprobs:
        assert [x for part in parts for x in getattr(part.logprobs, field)] == values
    (scored,) = complete(max_tokens=0, **options).choices
    assert scored.text == "Hello ñ world"
    assert scored.logprobs.token_logprobs == logprobs.token_logprobs[:5]


def test_an_added_bos_and_space_take_no_room(tmp_path):
    vocabulary = configured(sentence_piece_vocabulary(), add_bos_token=True)
    metadata, tensors = tiny_model(vocabulary=len(vocabulary["tokenizer.ggml.tokens"]))
    with prism.load(write_model(tmp_path / "m.gguf", metadata | vocabulary, tensors)) as model:
        assert Prompt(model, "abc abc").offsets() == [0, 0, 3]


def test_embeddings(server, model):
    texts = ["Hello world", "the end"]
    expected, body = model.embed(texts), {"input": texts, "dimensions": 64}
    reply = CreateEmbeddingResponse.model_validate(
        server.http.post("/v1/embeddings", json=body).json()
    )
    assert [(x.index, x.embedding) for x in reply.data] == list(enumerate(expected.tolist()))
    assert reply.usage.total_tokens == sum(len(model.tokenizer.encode(x)) for x in texts)
    embed = partial(server.client.embeddings.create, model="any")
    (packed,) = embed(input=texts[1], encoding_format="base64").data
    assert base64.b64decode(packed.embedding) == expected[1].tobytes()
    assert embed(input=model.tokenizer.encode(texts[0])).data[0].embedding == expected[0].tolist()


def test_a_model_that_cannot_embed_says_so(scripted):
    with pytest.raises(openai.BadRequestError, match="cannot embed"):
        scripted.client.embeddings.create(model="any", input="Hello")


def test_tokenizing_in_both_dialects(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    text, tokens = "a\xff<|im_end|>", [97, 0xC3, 0xBF, 319]
    assert post("/tokenize", content=text)["tokens"] == tokens
    assert post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == tokens
    assert 319 not in post("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [x["piece"] for x in pieces] == ["a", [0xC3], [0xBF], "<|im_end|>"]
    assert post("/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_the_model_list(server):
    assert [model.id for model in server.client.models.list()] == ["tiny.gguf"]
    assert server.client.models.retrieve("tiny.gguf").object == "model"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_metrics_count_requests_and_tokens(server, complete):
    def counts():
        return np.array(
            [
                server.metric("prism_requests_total", path="/v1/completions", status="200"),
                server.metric("prism_prompt_tokens_total"),
                server.metric("prism_completion_tokens_total"),
                server.metric("prism_first_token_seconds_count"),
            ]
        )

    server.wait_until_idle()
    before = counts()
    for stream in (False, True):
        list(complete(prompt=[1, 2, 3], logit_bias={"97": 100}, max_tokens=5, stream=stream))
    server.wait_until_idle()
    assert list(counts() - before) == [2, 6, 10, 1]
