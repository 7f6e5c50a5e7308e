"""Whatever else a model is doing, each request gets what it would get alone."""

import random
from collections import Counter
from functools import partial

import pytest

import prism
from prism.engine import speculation
from prism.engine.generation import Generation
from prism.engine.roster import Roster
from tests.architectures import hybrids
from tests.tiny import tiny_model, write_model

CONTEXT = 512


def windowed():
    metadata, tensors = hybrids.gpt_oss()
    return metadata | {"gpt-oss.attention.sliding_window": 70}, tensors


MODELS = {
    "full": partial(tiny_model, type="Q8_0"),
    "windowed": windowed,
    "hybrid": partial(hybrids.qwen35, head_width=128),
}


@pytest.fixture(scope="module", params=MODELS)
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("m") / "m.gguf", *MODELS[request.param]())


@pytest.fixture
def events(monkeypatch):
    """Counts what happened to drafts and to memory. Drafts are free, so that many are tried."""
    counts, accept, send_back = Counter(), Generation.accept, Roster.send_back

    def count_drafts(job, logits, start, draft):
        before = len(job.tokens)
        accept(job, logits, start, draft)
        if draft:
            counts["right" if job.tokens[before:-1] == draft else "wrong"] += 1

    def count_returns(roster, job, spoilt=False):
        counts["sent back"] += not spoilt
        send_back(roster, job, spoilt)

    monkeypatch.setattr(Generation, "accept", count_drafts)
    monkeypatch.setattr(Roster, "send_back", count_returns)
    monkeypatch.setattr(speculation.Costs, "ratio", lambda self, sequences, drafted: 1)
    return counts


def requests(rng, count):
    prompts = [rng.choices(range(300), k=200)]
    for _ in range(count):
        stem = rng.choice(prompts)
        prompt = stem[: rng.randint(1, 220)] + rng.choices(stem, k=rng.choice([0, 3, 70]))
        prompts.append(prompt)
        options = {
            "max_tokens": rng.choice([1, 20, 150]),
            "temperature": rng.choice([0, 0.3, 2]),
            "top_k": rng.choice([2, 40]),
            "repeat_penalty": rng.choice([1, 1.1]),
            "logprobs": rng.choice([None, 1]),
            "seed": rng.randrange(2),
            "ignore_eos": True,
        }
        yield from [(prompt, options)] * rng.choice([1, 2])


@pytest.mark.parametrize("seed", range(2))
def test_requests_cancellations_evictions_threads_and_drafts_change_no_token(path, events, seed):
    rng = random.Random(seed)
    asked = list(requests(rng, 16))
    with prism.load(path, threads=1, context=CONTEXT) as model:
        alone = [model.generate(x, cache=False, draft=0, **options) for x, options in asked]
    assert not events["wrong"]

    memory = prism.inspect(path, context=CONTEXT).memory
    is_tight, threads = seed > 0, rng.randint(1, 3)
    with prism.load(path, threads=threads, context=CONTEXT) as model:
        limit = model.status().memory_used + memory.state * (2 if is_tight else 100)
    with prism.load(path, threads=threads, context=CONTEXT, memory_limit=limit) as model:
        streams = []
        for prompt, options in asked:
            stream = model.stream(prompt, draft=rng.choice([None, 0, 1, 5]), **options)
            streams.append((next(stream), stream))
            abandoned = model.stream(rng.choice(asked)[0], ignore_eos=True)
            if rng.random() < 0.3:
                next(abandoned)
            status = model.status()
            assert status.memory_used <= status.memory_limit == limit
        together = [prism.Completion.join([first, *rest]) for first, rest in streams]
        abandoned.close()
        prompts = [prompt for prompt, _ in asked]
        batch = model.generate(prompts, **asked[0][1] | {"max_tokens": 140})
        cold = model.generate(prompts, cache=False, draft=0, **asked[0][1] | {"max_tokens": 140})

    for found, expected in zip(together + batch, alone + cold, strict=True):
        assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert any(result.usage.cached_tokens for result in together)
    assert events["wrong"] and events["right"]
    assert bool(events["sent back"]) == is_tight


def test_a_chat_turn_reads_again_at_most_the_last_reply(path):
    # Like a reasoning model's, this header is not in the history of the next turn.
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n(thinking){% endif %}"
    )
    messages = []
    with prism.load(path, chat_template=template, context=4096) as model:
        shared = 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{turn} " * 150})
            reply = model.chat(messages, seed=0, max_tokens=200, ignore_eos=True)
            assert reply.usage.cached_tokens >= shared
            shared = model.count_tokens(messages, variables={"add_generation_prompt": False})
            messages.append(reply.message)
        cold = model.chat(messages[:-1], seed=0, max_tokens=200, ignore_eos=True, cache=False)
    assert cold.tokens == reply.tokens
