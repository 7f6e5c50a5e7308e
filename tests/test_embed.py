"""`Model.embed`, on an encoder and on a decoder that has a pooling type."""

import numpy as np
import pytest

import prism
from prism.architectures.decoder import MAX_ENCODER_CONTEXT, STEP_TOKENS
from prism.backends.cpu.program import CpuProgram
from tests.architectures.plain import Plain
from tests.architectures.variants import variant
from tests.encoder import CLS, SEP, WIDTH, bert_states, tiny_bert
from tests.tiny import write_model

TOKENS = np.random.default_rng(0).integers(0, 320, 70)
POOLS = {
    "none": lambda x: x,
    "mean": lambda x: x.mean(0),
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
}


def tiny_qwen(context=128, pooling_type=3):
    return variant("qwen3", {"pooling_type": pooling_type}, context=context)


def expected_states(metadata, tensors):
    if metadata["general.architecture"] == "bert":
        return bert_states(tensors, TOKENS)
    return Plain(metadata, tensors | {"output.weight": np.eye(WIDTH)}, 128).logits(TOKENS)


def random_texts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 300, length).tolist() for length in lengths]


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    return np.sum((found - expected) ** 2) / np.sum(expected**2)


@pytest.fixture
def load(tmp_path):
    def load(metadata, tensors, **options):
        metadata = {key: value for key, value in metadata.items() if value is not None}
        return prism.load(write_model(tmp_path / "m.gguf", metadata, tensors), **options)

    return load


@pytest.fixture(params=[tiny_bert, tiny_qwen])
def family(request):
    return request.param


@pytest.mark.parametrize("pooling", POOLS)
def test_each_pooling_matches_a_float64_pass(load, family, pooling):
    expected = POOLS[pooling](expected_states(*family()))
    unit = expected / np.linalg.norm(expected, axis=-1, keepdims=True)
    with load(*family()) as model:
        assert error(model.embed(TOKENS, pooling=pooling, normalize=False), expected) < 1e-6
        assert error(model.embed([[1], TOKENS], pooling=pooling)[1], unit) < 1e-6


@pytest.mark.parametrize(("number", "pooling"), list(enumerate(POOLS)))
def test_the_file_chooses_the_pooling(load, number, pooling):
    with load(*tiny_bert(pooling_type=number)) as model:
        assert np.array_equal(model.embed("Hello"), model.embed("Hello", pooling=pooling))


def test_an_encoder_sees_all_of_a_text_that_is_longer_than_the_usual_step(load):
    (metadata, tensors), (tokens,) = tiny_bert(context=1100), random_texts(1100)
    with load(metadata, tensors) as model:
        states = model.embed(tokens, pooling="none", normalize=False)
    assert error(states, bert_states(tensors, tokens)) < 1e-6


def test_a_text_gets_the_same_bits_alone_or_in_a_batch_on_any_threads(load, family):
    texts = random_texts(300, 1, 700, 64, 65, 513, 1, *range(2, 90))
    with load(*family(context=700), threads=1) as model:
        alone = [model.embed(text) for text in texts]
    with prism.load(model.path, threads=2) as model:
        assert np.array_equal(model.embed(texts), alone)


def test_short_texts_fill_their_steps(load, family, monkeypatch):
    steps, run = [], CpuProgram.run

    def spy(self, spans, inputs, best):
        steps.append(sum(span.count for span in spans))
        return run(self, spans, inputs)

    monkeypatch.setattr(CpuProgram, "run", spy)
    with load(*family()) as model:
        model.embed(random_texts(*[1, 7, 16, 30] * 100))
    assert min(steps[:-1]) > STEP_TOKENS - 30


def test_the_shape_follows_the_input(load):
    with load(*tiny_bert()) as model:
        assert np.array_equal(model.embed("a"), model.embed([CLS, ord("a"), SEP]))
        inputs = ["", [5], ["a"], [], np.ones((3, 2), int)]
        shapes = [(WIDTH,), (WIDTH,), (1, WIDTH), (0, WIDTH), (3, WIDTH)]
        assert [model.embed(x).shape for x in inputs] == shapes
        assert [len(rows) for rows in model.embed(["a", "ab"], pooling="none")] == [3, 4]


def test_a_long_text_is_refused_or_cut_between_its_special_tokens(load):
    with load(*tiny_bert(), context=8) as model:
        with pytest.raises(prism.RequestError, match=r"text 2 has 9 tokens.* holds 8"):
            model.embed(["abcdef", "abcdefg"])
        assert np.array_equal(model.embed("abcdefghi", truncate=True), model.embed("abcdef"))
        assert np.array_equal(model.embed(range(20), truncate=True), model.embed(range(8)))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", []], {}, "text 2 is empty"),
        ([320], {}, "token id"),
        (None, {}, "NoneType"),
        ("a", {"pooling": "rank"}, "not 'rank'"),
        ("a", {"truncate": "no"}, "truncate must be"),
    ],
)
def test_a_bad_request_is_refused(load, texts, options, message):
    with load(*tiny_bert()) as model, pytest.raises(prism.RequestError, match=message):
        model.embed(texts, **options)


@pytest.mark.parametrize(("number", "message"), [(None, "no pooling"), (4, "'rank'"), (9, "is 9")])
def test_a_file_without_a_usable_pooling_needs_the_callers(load, number, message):
    with load(*tiny_bert(pooling_type=number)) as model:
        with pytest.raises(prism.PrismError, match=message):
            model.embed("a")
        assert model.embed("a", pooling="cls").shape == (WIDTH,)


@pytest.mark.parametrize("number", [None, 0])
def test_a_decoder_with_no_pooling_type_does_not_embed(load, number):
    model = load(*tiny_qwen(pooling_type=number))
    with model, pytest.raises(prism.ModelError, match="cannot embed"):
        model.embed("a")


def test_a_decoder_that_embeds_gives_the_same_logits(load):
    with load(*tiny_qwen(pooling_type=None)) as model:
        logits = model.logits(TOKENS)
    with load(*tiny_qwen()) as model:
        assert np.array_equal(model.logits(TOKENS), logits)


@pytest.mark.filterwarnings("error")
def test_an_encoder_does_not_generate(load):
    metadata, tensors = tiny_bert()
    with load(metadata | {"tokenizer.chat_template": None}, tensors) as model:
        for call in (model.generate, model.stream, model.logits, model.chat):
            with pytest.raises(prism.ModelError, match="encoder"):
                call("a")


def test_an_encoders_context_is_limited(load):
    with pytest.raises(prism.ModelError, match="128 positions"):
        load(*tiny_bert(), context=129)
    long = tiny_bert(context=MAX_ENCODER_CONTEXT + 1)
    with pytest.raises(prism.ModelError, match=f"at most {MAX_ENCODER_CONTEXT}"):
        load(*long, context=MAX_ENCODER_CONTEXT + 1)
    with load(*long) as model:
        assert model.context == MAX_ENCODER_CONTEXT


def test_a_damaged_embedding_is_refused_and_the_model_goes_on(load):
    metadata, tensors = tiny_bert()
    tensors["token_embd.weight"][7] = np.nan
    with load(metadata, tensors) as model:
        before = model.embed([1, 2])
        with pytest.raises(prism.ModelError, match="not finite"):
            model.embed([1, 2, 7])
        assert np.array_equal(model.embed([1, 2]), before)
