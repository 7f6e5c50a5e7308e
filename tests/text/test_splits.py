import random

import pytest
from tokenizers import Regex, pre_tokenizers

from prism.text.splits import SPLITS
from prism.text.words import encode_by_word


def splitter(split):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    cut = pre_tokenizers.Sequence(steps).pre_tokenize_str
    return lambda text: [word for word, _ in cut(text)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|LL| 1234567|\r|\n|camelCase|\u0301.|\n|/"),
        ("smollm", "I|'|LL| |1|2|3|4|5|6|7|\r|\n|camelCase|\u0301.|\n|/"),
        ("llama3", "I|'LL| |123|456|7|\r\n|camelCase|\u0301.\n|/"),
        ("qwen2", "I|'LL| |1|2|3|4|5|6|7|\r\n|camelCase|\u0301.\n|/"),
        ("qwen35", "I|'LL| |1|2|3|4|5|6|7|\r\n|camelCase\u0301|.\n|/"),
        ("tekken", "I|'LL| |1|2|3|4|5|6|7|\r\n|camel|Case\u0301|.\n/"),
        ("tekken-num3", "I|'LL| |1|234|567|\r\n|camel|Case\u0301|.\n/"),
        ("gpt-4o", "I'LL| |123|456|7|\r\n|camel|Case\u0301|.\n/"),
        ("deepseek-v3", "I|'LL| |123|456|7|\r\n|camelCase\u0301|.\n|/"),
        ("deepseek-llm", "I|'|LL| |1234567|\r|\n|camelCase|\u0301|.|\n|/"),
    ],
)
def test_each_family_cuts_in_its_own_places(name, words):
    assert splitter(SPLITS[name])(words.replace("|", "")) == words.split("|")


@pytest.mark.parametrize("name", {split: name for name, split in SPLITS.items()}.values())
def test_going_word_by_word_changes_no_cut(name):
    split = splitter(SPLITS[name])
    alphabet = "aaZZs'   \n\n\n\r\t\x1c\xa0\u3000\u0301./_(12²é你م🦙"
    text = "".join(random.Random(0).choices(alphabet, k=20_000))
    assert encode_by_word(split, text) == split(text)


def test_text_with_no_word_in_it_is_cut_too_and_loses_nothing():
    assert encode_by_word(lambda word: [len(word)], " " * (2**20 + 3)) == [2**20, 3]
