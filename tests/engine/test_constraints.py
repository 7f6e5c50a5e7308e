import itertools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from prism.errors import RequestError
from prism.text import answer_grammar
from tests.text.replies import SPEAKER, Speaker, Weather
from tests.text.vocabulary import configured, sentence_piece_vocabulary, tiny_vocabulary

PIECES = Speaker(sentence_piece_vocabulary())
COMPOSING = Speaker(tiny_vocabulary() | {"tokenizer.ggml.normalizer.nfc": True})


class Cat(BaseModel):
    kind: Literal["cat"]
    born: date


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: tuple[int, bool]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


def made(schema=None, regex=None, grammar=None):
    return answer_grammar(schema, regex, grammar)


def text_of(speaker, tokens):
    return b"".join(map(speaker.tokenizer.piece, tokens)).decode()


@pytest.mark.parametrize("speaker", [SPEAKER, PIECES])
@pytest.mark.parametrize("model", [Weather, Home])
def test_any_allowed_tokens_make_a_valid_instance(speaker, model):
    for seed in range(10):
        text = text_of(speaker, speaker.babble(made(model), seed))
        assert model.model_validate_json(text, extra="forbid")


def test_whitespace_in_json_is_bounded():
    value = {"a": [1, "b  c"], "d": None}
    for style in ({}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert SPEAKER.allows(made({}), json.dumps(value, **style))
    for text in (" [1]", "[  1]", "[\n\n1]", "[\n" + " " * 41 + "1]", "[1]\n"):
        assert not SPEAKER.allows(made({}), text)


def test_an_object_has_only_the_keys_that_it_lists_unless_it_says_so():
    listed, text = {"properties": {"a": {}}}, '{"a": 1, "b": 2}'
    assert not SPEAKER.allows(made(listed), text)
    assert not SPEAKER.allows(made({"items": listed}), f"[{text}]")
    assert SPEAKER.allows(made(listed | {"additionalProperties": True}), text)
    assert SPEAKER.allows(made(listed | {"required": ["b"]}), text)
    assert SPEAKER.allows(made({"allOf": [listed, {"properties": {"b": {}}}]}), text)
    assert listed == {"properties": {"a": {}}}


def test_the_mask_allows_exactly_the_tokens_that_fit():
    constraint, tokenizer = SPEAKER.grammars.start(made(regex="[a-z<>|_]+")), SPEAKER.tokenizer
    pieces = enumerate(tokenizer.pieces(SPEAKER.width))
    fitting = {token for token, piece in pieces if re.fullmatch(b"[a-z<>|_]+", piece)}
    for ends in (set(), tokenizer.end_tokens):
        logits = np.arange(SPEAKER.width, dtype=np.float32)
        constraint.mask(logits)
        expected = fitting - tokenizer.control_tokens | ends
        assert logits.tolist() == [x if x in expected else -np.inf for x in range(SPEAKER.width)]
        constraint.accept(ord("a"))


@pytest.mark.parametrize(
    ("speaker", "text"),
    [(SPEAKER, "Hello world"), (PIECES, "abc abc"), (PIECES, " abc"), (COMPOSING, "e\u0301")],
)
def test_forced_tokens_spell_the_forced_text(speaker, text):
    constraint = speaker.grammars.start(made(regex=text + "[0-9]"))
    forced = constraint.forced()
    assert text_of(speaker, forced) == text
    assert constraint.forced() == forced
    assert len(forced) < len(text) or speaker is COMPOSING


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= word "a"\nword ::= [ab]+', "[ab]+a"),
        ('root ::= "a" | "ab" | root "b" "-"', "ab?(b-)*"),
        ('root ::= (as "a")* | "-" root\nas ::= "a"* # A comment', "-*a*"),
        ("root ::= [^a] . [a\\-b]?", "[^a].[-ab]?"),
        (
            '\ufeffroot ::= start{2} [\\u0061-\\x62]{1,}\r\n\r\nstart ::= "\\n" |\r\n  "-"',
            "[\n-]{2}[ab]+",
        ),
        ('start: "a" (B | "-")~1..2\nB: /b/', "a[b-]{1,2}"),
    ],
)
def test_a_grammar_matches_what_the_same_regex_does(grammar, pattern):
    compiled = made(grammar=grammar)
    for length in range(4):
        for text in map("".join, itertools.product("ab-\n", repeat=length)):
            assert SPEAKER.allows(compiled, text) == bool(re.fullmatch(pattern, text, re.DOTALL))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {}, "regex": "a"}, "only one of schema and regex"),
        ({"schema": "{"}, "not valid JSON"),
        ({"schema": int}, "Pydantic class"),
        ({"schema": {"const": float("nan")}}, "JSON data"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "^the schema .*uniqueItems..$"),
        ({"schema": {"type": "string", "format": "color"}}, "format: color$"),
        ({"schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"$ref": "#"}}, "no text"),
        ({"regex": 1}, "must be text"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a" * 2**21}, "longer than"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "start: a\n\na: b"}, 'line 3: unknown name: "b"'),
        ({"grammar": "root ::= a"}, "'a' is not defined"),
        ({"grammar": 'a ::= "a"'}, "'root' is not defined"),
        ({"grammar": 'root ::= "a\\'}, "backslash"),
        ({"grammar": 'a ::= "a"\nroot ::= ("a"'}, "line 2"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        SPEAKER.grammars.start(made(**options))


def test_a_vocabulary_must_be_able_to_end_a_reply():
    with pytest.raises(RequestError, match="end token"):
        Speaker(configured(sentence_piece_vocabulary(), eos_token_id=9999)).grammars.start(made({}))


def test_threads_may_start_at_once():
    speaker = Speaker(tiny_vocabulary())
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: speaker.babble(made(regex=f"a{{{n}}}"), 0), range(8))
    assert [len(tokens) for tokens in replies] == list(range(8))


def test_the_library_is_imported_only_for_a_grammar():
    code = "import sys, prism.engine.constraints; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
