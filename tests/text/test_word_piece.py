import pytest

from prism.errors import RequestError
from prism.gguf import Metadata
from prism.text import Tokenizer
from tests.text.vocabulary import CONTROL, NORMAL, configured

ENTRIES = ["[UNK]", "[CLS]", "[SEP]", "▁un", "▁u", "able", "a", "s", "▁a", "▁!", "▁你", "▁É", "▁é"]


def build(**settings):
    defaults = {
        "model": "bert",
        "tokens": ENTRIES,
        "token_type": [CONTROL] * 3 + [NORMAL] * 10,
        "unknown_token_id": 0,
        "cls_token_id": 1,
        "seperator_token_id": 2,
    }
    return Tokenizer(Metadata(configured({}, **defaults | settings)))


def entries(text, **settings):
    return " ".join(ENTRIES[token] for token in build(**settings).encode(text, add_special=False))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("unables", "▁un able s"),
        ("\tÚN\0able!a\xa0你你\n", "▁un able ▁! ▁a ▁你 ▁你"),
        ("unablex able a", "[UNK] [UNK] ▁a"),
        ("a" * 100 + " " + "a" * 101, "▁a" + " a" * 99 + " [UNK]"),
        ("[SEP]", "[UNK] [UNK] [UNK]"),
    ],
)
def test_a_word_is_spelled_with_the_longest_pieces_or_is_unknown_as_a_whole(text, expected):
    assert entries(text) == expected
    assert entries(f"{text} " * 300) == " ".join([expected] * 300)


def test_the_file_may_keep_case_and_accents():
    assert entries("É") == "[UNK]"
    assert entries("É", **{"normalizer.lowercase": False}) == "▁É"
    assert entries("É", **{"normalizer.strip_accents": False}) == "▁é"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bos_token_id": 0, "eos_token_id": 0, "add_eos_token": False},
        {"cls_token_id": None, "seperator_token_id": None, "bos_token_id": 1, "eos_token_id": 2},
    ],
)
def test_a_text_lies_between_cls_and_sep(settings):
    assert build(**settings).encode("a") == [1, 8, 2]


def test_decoding_joins_pieces_into_words():
    assert build().decode(build().encode("Unables a")) == "unables a"


def test_without_an_unknown_token_the_word_is_named():
    with pytest.raises(RequestError, match="cannot spell 'Zebra'"):
        build(unknown_token_id=None).encode("a Zebra")
