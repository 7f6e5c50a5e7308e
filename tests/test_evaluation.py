import tracemalloc
from random import Random

import numpy as np
import pytest

import prism
from prism import evaluation
from prism.evaluation import perplexity
from tests.text.vocabulary import configured, tiny_vocabulary
from tests.tiny import tiny_model, write_model

WORDS = [" the", " world", " cat", "é", "12", "\n", "<|im_end|>", "Hello"]
TEXT = "".join(Random(0).choices(WORDS, k=60))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """The tiny model, with some noise in its head or some tokenizer keys changed."""
    models = []

    def load(noise=0.0, vocabulary=320, context=1024, **settings):
        metadata, tensors = tiny_model(vocabulary=vocabulary, context=context)
        gains = tensors["output_norm.weight"]
        gains += noise * np.random.default_rng(0).standard_normal(gains.shape)
        path = tmp_path_factory.mktemp("evaluation") / f"{len(models)}.gguf"
        models.append(prism.load(write_model(path, configured(metadata, **settings), tensors)))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.fixture(scope="module")
def model(load):
    return load()


def predictions(model, chunk, bos=()):
    """For each position that llama.cpp scores: the probabilities, and the token that came."""
    tokens = [*bos, *model.tokenizer.encode(TEXT, add_special=False)]
    for start in range(0, len(tokens) - chunk + 1, chunk):
        run = [*bos, *tokens[start + len(bos) : start + chunk]]
        weights = np.exp(model.logits(run).astype(float))
        for position in range(chunk // 2, chunk - 1):
            yield weights[position] / weights[position].sum(), run[position + 1]


@pytest.mark.parametrize(("chunk", "bos"), [(32, ()), (9, ()), (32, (317,))])
def test_the_second_half_of_each_whole_chunk_is_scored(load, chunk, bos):
    model = load(add_bos_token=bool(bos))
    losses = [-np.log(p[token]) for p, token in predictions(model, chunk, bos)]
    result = perplexity(model, TEXT, chunk=chunk)
    assert result.chunks == len(model.tokenizer.encode(TEXT)) // chunk > 2
    assert result.tokens == len(losses)
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-6)
    error = result.perplexity * np.std(losses, ddof=1) / np.sqrt(len(losses))
    assert result.standard_error == pytest.approx(error, rel=1e-5)
    assert result.mean_kl is None


def test_divergence_from_a_reference(load, model, monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK_VALUES", 4 * model.vocabulary_size)
    reference = load(noise=0.5)
    p, q = (np.array([row for row, _ in predictions(x, 32)]) for x in (reference, model))
    divergences = (p * np.log(p / q)).sum(axis=1)
    result = perplexity(model, TEXT, reference=reference, chunk=32)
    assert result.mean_kl == pytest.approx(divergences.mean(), rel=1e-5)
    assert result.p99_kl == pytest.approx(np.quantile(divergences, 0.99), rel=1e-5)
    assert 0 < result.top_agreement == np.mean(p.argmax(axis=1) == q.argmax(axis=1)) < 1
    assert result.perplexity == perplexity(model, TEXT, chunk=32).perplexity
    assert result.reference_perplexity == perplexity(reference, TEXT, chunk=32).perplexity


def test_a_model_does_not_diverge_from_itself(model):
    result = perplexity(model, TEXT, reference=model, chunk=32)
    assert (result.mean_kl, result.p99_kl, result.top_agreement) == (0, 0, 1)


def test_a_limit_takes_the_first_chunks_and_never_reads_the_rest(model):
    text, stages = " assistant" * 1000, []
    expected = perplexity(
        model, model.tokenizer.decode(model.tokenizer.encode(text)[:64]), chunk=32
    )
    unreadable = text * 10 + "\ud800"
    result = perplexity(model, unreadable, chunk=32, chunks=2, progress=lambda *x: stages.append(x))
    assert result == expected
    assert [stage[1:] for stage in stages] == [(0, 2), (1, 2), (2, 2)]
    assert perplexity(model, TEXT, chunk=32, chunks=999) == perplexity(model, TEXT, chunk=32)


def test_logits_are_not_kept(model):
    def peak(chunks):
        tracemalloc.start()
        try:
            perplexity(model, TEXT * 100, chunk=256, chunks=chunks)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    logits_of_a_chunk = 128 * model.vocabulary_size * 4
    assert peak(20) - peak(2) < 4 * logits_of_a_chunk


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "too short: it has 0 tokens, and a chunk takes 512"),
        ("x" * 31, {"chunk": 32, "chunks": 1}, "too short: it has 31 tokens"),
        (b"text", {}, "expected text, not bytes"),
        (TEXT, {"chunk": 7}, "chunk must be a whole number from 8 to 1024"),
        (TEXT, {"chunk": 1025}, "chunk must be a whole number from 8 to 1024"),
        (TEXT, {"chunks": 0}, "chunks must be a whole number of at least 1"),
        (TEXT, {"reference": "other.gguf"}, "must be a loaded model, not str"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_input_is_refused(model, text, options, message):
    with pytest.raises(prism.RequestError, match=message):
        perplexity(model, text, **options)


def test_a_reference_that_does_not_compare_is_refused(load, model):
    *tokens, second_last, last = tiny_vocabulary()["tokenizer.ggml.tokens"]
    for reference, message in [
        (load(vocabulary=300), r"\d.gguf has another vocabulary .*300 tokens, not 320"),
        (load(tokens=[*tokens, last, second_last]), "another vocabulary .*not the same"),
        (load(context=16), "chunk must be a whole number from 8 to 16"),
    ]:
        with pytest.raises(prism.RequestError, match=message):
            perplexity(model, TEXT, reference=reference, chunk=32)
