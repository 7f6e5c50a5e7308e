import numpy as np
import pytest

from prism.engine.generation import Generation, Reply
from prism.engine.options import settle
from prism.engine.results import Completion
from prism.gguf import Metadata
from prism.text import Tokenizer, plain_reader
from tests.text.vocabulary import CONTROL, configured, tiny_vocabulary, with_tokens

END = 319
ADDED = 320


def generate(script, prompt=b"?", vocabulary=None, streamed=True, **options):
    """The pieces of a model that wants to say `script`, and otherwise "!"."""
    tokenizer = Tokenizer(Metadata(vocabulary or tiny_vocabulary()))
    settings = settle({"temperature": 0, **options}, {}, len(tokenizer))
    reader, limit = plain_reader(tokenizer, settings.stop), options.get("max_tokens", 100)
    job = Generation(
        list(prompt), settings, Reply(reader, tokenizer.end_tokens, limit, 0), streamed
    )
    for token in script:
        if job.live:
            logits = np.zeros((1, len(tokenizer)), np.float32)
            logits[0, [ord("!"), token]] = 1, 2
            job.accept(logits, len(job.tokens) - 1)
    assert job.finished
    return list(iter(job.outbox.get, None))


def said(*arguments, **options):
    completion = Completion.join(generate(*arguments, **options))
    return completion.text, completion.finish_reason


@pytest.mark.parametrize(
    "name",
    [
        *("<|eot_id|>", "<|eom_id|>", "<|end|>", "<|end_of_text|>"),
        *("<end_of_turn>", "<eos>", "<turn|>"),
    ],
)
def test_an_end_token_is_known_by_name_and_never_printed(name):
    vocabulary = with_tokens(tiny_vocabulary(), CONTROL, name)
    assert said([*b"a", ADDED, *b"b"], vocabulary=vocabulary) == ("a", "stop")


@pytest.mark.parametrize("key", ["eos", "eot", "eom"])
def test_an_end_token_is_known_by_its_key(key):
    vocabulary = configured(tiny_vocabulary(), **{f"{key}_token_id": ord(".")})
    assert said(b"a.b", vocabulary=vocabulary) == ("a", "stop")


def test_in_a_vocabulary_with_channels_end_does_not_stop():
    vocabulary = with_tokens(tiny_vocabulary(), CONTROL, "<|end|>", "<|return|>", "<|call|>")
    assert said([*b"a", ADDED, *b"b", ADDED + 1], vocabulary=vocabulary) == ("a<|end|>b", "stop")


def test_ignore_eos_takes_the_next_best_token():
    assert said([END, 317], ignore_eos=True, max_tokens=2) == ("!!", "length")


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (b"N O P Q R", {"stop": "O P Q"}, ("N ", "stop")),
        (b"P Q R", {"stop": "O P Q", "prompt": b"O ", "max_tokens": 5}, ("P Q R", "length")),
        ([*b"O P X", END], {"stop": "O P Q"}, ("O P X", "stop")),
        ([*b"O P", END], {"stop": "O P Q"}, ("O P", "stop")),
        (b"O P", {"stop": "O P Q", "max_tokens": 3}, ("O P", "length")),
        (b"abcd", {"stop": ["", "c", "bcd"]}, ("a", "stop")),
        (b"ab", {"stop": "b", "max_tokens": 2}, ("a", "stop")),
        (b"abc", {"max_tokens": 0}, ("", "length")),
        (b"abc", {"max_tokens": 1}, ("a", "length")),
        ("a🦙".encode(), {"max_tokens": 3}, ("a\ufffd", "length")),
        (b"aa", {"prompt": b"a", "presence_penalty": 1.5, "max_tokens": 1}, ("!", "length")),
    ],
)
@pytest.mark.parametrize("streamed", [True, False])
def test_where_generation_ends(script, options, expected, streamed):
    assert said(script, streamed=streamed, **options) == expected


def test_pieces_hold_whole_characters_and_only_the_last_has_an_ending():
    script = [*"🦙".encode(), END]
    *pieces, last = generate(script)
    assert [piece.text for piece in pieces] == ["", "", "", "🦙"]
    assert not any(piece.finish_reason or piece.usage for piece in pieces)
    assert Completion.join([*pieces, last]).tokens == script
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (1, 5)
