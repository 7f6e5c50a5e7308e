"""The Python interface, and its promise of the same bits for the same input."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import prism
from prism.engine.sampling import Sampler
from tests.text.vocabulary import configured
from tests.tiny import tiny_model, write_model

TOKENS = np.random.default_rng(0).integers(0, 300, 700).tolist()
SEEDED = {"seed": 0, "max_tokens": 12, "ignore_eos": True, "temperature": 1.5}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=[("llama", "F32"), ("qwen3", "Q8_0")], ids=" ".join)
def path(request, tmp_path_factory):
    family, type = request.param
    return write_model(tmp_path_factory.mktemp(family) / "m.gguf", *tiny_model(family, type=type))


@pytest.fixture
def model(path):
    with prism.load(path, threads=2) as model:
        yield model


@pytest.fixture
def sampled(monkeypatch):
    """Each history that a token was sampled for, with the logits."""
    seen, sample = [], Sampler.sample

    def spy(self, logits, history):
        seen.append((list(history), logits.copy()))
        return sample(self, logits, history)

    monkeypatch.setattr(Sampler, "sample", spy)
    return seen


@pytest.mark.parametrize("threads", [1, 3])
def test_nothing_depends_on_the_thread_count(path, model, threads):
    with prism.load(path, threads=threads) as other:
        assert np.array_equal(other.logits(TOKENS), model.logits(TOKENS))
        assert other.generate(TOKENS, **SEEDED) == model.generate(TOKENS, **SEEDED)


def test_logits_do_not_depend_on_how_the_prompt_is_cut(model, sampled):
    for length in range(1, 514):
        usage = model.generate(TOKENS[:length], max_tokens=1).usage
        assert usage.cached_tokens == length - 1
    one_by_one = np.array([logits for _, logits in sampled])
    assert np.array_equal(model.logits(TOKENS[:513]), one_by_one)
    for length in (511, 512, 513):
        model.generate(TOKENS[:length], max_tokens=1, cache=False)
        assert np.array_equal(sampled[-1][1], one_by_one[length - 1])


def test_nothing_depends_on_batch_mates_or_cache_hits(model, sampled):
    prompts = [TOKENS, "Hello", TOKENS[:65], [*TOKENS[:300], 5, 6], *([n] for n in range(16))]
    alone = [model.generate(prompt, cache=False, **SEEDED).tokens for prompt in prompts]
    expected = {tuple(history): logits for history, logits in sampled}
    sampled.clear()
    model.generate(TOKENS[:400], **SEEDED)
    sampled.clear()
    together = model.generate(prompts, **SEEDED)
    assert [result.tokens for result in together] == alone
    assert [result.usage.cached_tokens for result in together[2:4]] == [64, 300]
    assert all(np.array_equal(logits, expected[tuple(history)]) for history, logits in sampled)


def test_threads_that_share_models_get_what_they_would_alone(model, tmp_path):
    with prism.load(write_model(tmp_path / "m.gguf", *tiny_model(seed=1)), threads=2) as other:
        calls = [(each, TOKENS[:n]) for n in (3, 600, 70, 200) for each in (model, other)]
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(each.generate, prompt, **SEEDED) for each, prompt in calls]
        alone = [each.generate(prompt, cache=False, **SEEDED).tokens for each, prompt in calls]
    assert [future.result().tokens for future in futures] == alone


def test_greedy_tokens_are_the_best_logits(model):
    tokens = model.generate(TOKENS[:9], temperature=0, max_tokens=8).tokens
    assert model.logits(TOKENS[:9] + tokens)[8:-1].argmax(axis=1).tolist() == tokens


def test_seeds_differ(model):
    results = [model.generate("Hi", **{**SEEDED, "seed": seed}) for seed in (0, 1, 0)]
    assert results[0].tokens == results[2].tokens != results[1].tokens


def test_a_stream_joins_to_the_completion_even_after_one_was_abandoned(model):
    expected = model.generate(TOKENS, cache=False, **SEEDED)
    next(model.stream(TOKENS, seed=0, ignore_eos=True))
    pieces = list(model.stream(TOKENS, **SEEDED))
    assert "".join(piece.text for piece in pieces) == expected.text
    assert [piece.tokens for piece in pieces] == [[token] for token in expected.tokens]


def test_chat_completes_the_rendered_template(model):
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    reply = model.chat(HELLO, **SEEDED)
    assert reply == model.generate(prompt, cache=False, **SEEDED)
    assert reply.usage.prompt_tokens == model.count_tokens(HELLO) == 9
    assert "".join(piece.text for piece in model.chat(HELLO, stream=True, **SEEDED)) == reply.text
    assert model.chat([*HELLO, reply.message, *HELLO], **SEEDED).usage.cached_tokens >= 9


def test_the_asyncio_calls_give_what_the_blocking_ones_do(model):
    options = {**SEEDED, "cache": False}

    async def joined(pieces):
        return prism.Completion.join([piece async for piece in pieces])

    async def all_at_once():
        return await asyncio.gather(
            model.agenerate([TOKENS, "Hi"], **options),
            joined(model.astream("Hi", **options)),
            model.achat(HELLO, **options),
            joined(await model.achat(HELLO, stream=True, **options)),
        )

    batch, reply = model.generate([TOKENS, "Hi"], **options), model.chat(HELLO, **options)
    assert asyncio.run(all_at_once()) == [batch, batch[1], reply, reply]


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_logprobs_are_the_models_own_whatever_the_sampling(model, max_tokens):
    options = {**SEEDED, "max_tokens": max_tokens, "repeat_penalty": 3, "logit_bias": {7: 2}}
    plain = model.generate(TOKENS[:150], **options)
    result = model.generate(TOKENS[:150], logprobs=3, prompt_logprobs=3, **options)
    assert (plain.tokens, plain.logprobs, plain.prompt_logprobs) == (result.tokens, None, None)
    sequence, found = TOKENS[:150] + result.tokens, result.prompt_logprobs + result.logprobs
    logits = model.logits(sequence[:-1]).astype(float)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for row, token, entry in zip(expected, sequence[1:], found, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-5))
        assert list(entry.top) == np.argsort(-row, kind="stable")[:3].tolist()
        assert list(entry.top.values()) == pytest.approx(np.sort(row)[:-4:-1], abs=1e-5)


def test_logits_may_start_later(model):
    assert np.array_equal(model.logits(TOKENS, start=530), model.logits(TOKENS)[530:])
    with pytest.raises(prism.RequestError, match="start must be"):
        model.logits([1, 2], start=2)


def test_the_context_bounds_prompts_and_replies(path):
    with prism.load(path, context=64) as model:
        result = model.generate(TOKENS[:60], ignore_eos=True)
        assert (len(result.tokens), result.finish_reason) == (4, "length")
        assert len(model.generate(TOKENS[:60], ignore_eos=True, max_tokens=50).tokens) == 4
        assert model.logits(TOKENS[:64]).shape == (64, 320)
        for call, length in [(model.generate, 64), (model.stream, 70), (model.logits, 65)]:
            with pytest.raises(prism.RequestError, match=f"{length} tokens.* 64"):
                call(TOKENS[:length])


def test_a_prompt_far_past_the_context_is_refused_before_all_of_it_is_tokenized(model):
    text = "a b " * 100_000 + "\ud800"  # Reaching the end would give another error.
    for call in (model.generate, model.logits, lambda x: model.chat([HELLO[0] | {"content": x}])):
        with pytest.raises(prism.RequestError, match=r"about \d{6} tokens.* 1024"):
            call(text)


def test_bad_prompts_are_refused(model):
    for prompt in ["", [], [320], [-1], [1.5], [True], b"Hi", None, ["Hi", 3], np.int32(3)]:
        with pytest.raises(prism.RequestError):
            model.generate(prompt)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"context": 1 << 40},
        {"gpu_layers": -1},
        {"gpu_layers": "most"},
        {"memory_limit": "1G"},
        {"cpu_moe": 1},
        {"repack": "no"},
    ],
)
def test_bad_load_options_are_refused(options):
    with pytest.raises(prism.RequestError, match=next(iter(options))):
        prism.load("model.gguf", **options)


def test_a_prompt_that_spells_bos_gets_only_one(tmp_path):
    metadata, tensors = tiny_model()
    path = write_model(tmp_path / "m.gguf", configured(metadata, add_bos_token=True), tensors)
    with prism.load(path) as model:
        assert len(model.logits("<|endoftext|>A")) == len(model.logits("A")) == 2


def test_a_file_with_no_vocabulary_works_on_ids(tmp_path):
    with prism.load(write_model(tmp_path / "m.gguf", *tiny_model(vocabulary=50))) as model:
        result = model.generate([1, 2], max_tokens=3)
    assert (result.text, len(result.tokens)) == ("", 3)


@pytest.mark.parametrize("length", [8, 9])
def test_a_nan_is_an_error_that_spoils_no_later_request(tmp_path, length):
    metadata, tensors = tiny_model()
    format, raw = tensors["token_embd.weight"]
    table = tensors["token_embd.weight"] = format.decode(raw).copy()
    table[300] = np.nan
    with prism.load(write_model(tmp_path / "m.gguf", metadata, tensors)) as model:
        for call in (model.logits, model.generate):
            with pytest.raises(prism.ModelError, match="not finite"):
                call([*TOKENS[:length], 300, 300, 300])
        warm = model.generate(TOKENS[:length], **SEEDED)
        assert warm.usage.cached_tokens == length - 1
        assert warm.tokens == model.generate(TOKENS[:length], cache=False, **SEEDED).tokens
