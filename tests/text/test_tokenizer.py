import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from prism.errors import ModelError, PrismWarning, RequestError
from prism.gguf import Metadata, read_gguf
from prism.text import Tokenizer
from tests.text.vocabulary import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    configured,
    sentence_piece_vocabulary,
    spell,
    tiny_vocabulary,
    with_tokens,
)

BPE, PIECES = tiny_vocabulary(), sentence_piece_vocabulary()
GEMMA4 = configured(PIECES, model="gemma4", merges=["a b", "b c", "▁ ▁", "▁ a"], bos_token_id=1)
PUBLIC_CASES = Path(__file__).parents[3] / "shared" / "data" / "vocab"
AWKWARD = "\ta\r\nb" + " " * 200 + "\xa0e\u0301 👩\u200d👩\u200d👧 1234567 I'LL\0"

lossless = pytest.mark.parametrize(
    "metadata", [BPE, PIECES, GEMMA4], ids=["gpt2", "llama", "gemma4"]
)


def build(metadata, **settings):
    return Tokenizer(Metadata(configured(metadata, **settings)))


def entries(metadata, text, parse_special=False, **settings):
    tokens = build(metadata, **settings).encode(text, False, parse_special)
    return [metadata["tokenizer.ggml.tokens"][token] for token in tokens]


@pytest.mark.parametrize(
    "name", ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"]
)
def test_ids_equal_those_of_the_original_tokenizers(name):
    path = PUBLIC_CASES / f"{name}.gguf"
    if not path.exists():
        pytest.skip("the public tokenizer cases are not here")
    tokenizer = Tokenizer(read_gguf(path).metadata)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().split("\n")[: len(texts)]
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        tokens = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_special=False) == tokens
        assert name == "bert-bge" or tokenizer.decode(tokens) == text


def test_bpe_merges_within_words_by_rank():
    assert len(build(BPE)) == 320
    assert entries(BPE, "Hello the user's") == ["Hello", "Ġthe", "Ġ", "user", "'", "s"]
    assert entries(BPE, "ere") == ["er", "e"]


def test_sentence_piece_merges_by_score_and_falls_back_on_bytes():
    assert entries(PIECES, "abc cabc") == ["▁abc", "▁", "c", "a", "bc"]
    assert entries(PIECES, "é") == ["▁", "<0xC3>", "<0xA9>"]


def test_a_sentence_piece_entry_may_span_words():
    spanning = with_tokens(PIECES, NORMAL, "c▁")
    assert entries(spanning, "c " * 1000 + "c") == ["▁", *["c▁"] * 1000, "c"]


@pytest.mark.parametrize("settings", [{}, {"model": "gpt2", "pre": "gemma4"}])
def test_gemma4_merges_characters_by_rank_and_falls_back_on_bytes(settings):
    expected = ["ab", "c", "▁▁", "▁a", "<0xC3>", "<0xA9>"]
    assert entries(GEMMA4, "abc   aé", **settings) == expected
    assert entries(GEMMA4, "abc   aé" * 500, **settings) == expected * 500


@pytest.mark.parametrize(
    ("model", "after_user"),
    [
        ({"general.architecture": "phi3"}, ["▁a"]),
        ({"general.architecture": "llama", "general.name": "Phi 3 Mini"}, ["▁a"]),
        ({"general.architecture": "llama"}, ["▁▁", "<0x0A>", "a"]),
    ],
)
def test_only_the_tokens_that_phi3_added_take_the_whitespace_after_them(model, after_user):
    metadata = with_tokens(PIECES, CONTROL, "<|user|>") | model
    expected = ["<s>", "▁", "<0x0A>", "<|user|>", *after_user]
    assert entries(metadata, "<s>\n<|user|> \na", True) == expected


def test_unigram_gives_the_ids_of_the_model_that_it_came_from():
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the fine cat sat on the mat", "a thin fin, 12 cats"] * 5),
        model_writer=file,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = ModelProto.FromString(file.getvalue())
    tokenizer = build(
        {},
        model="t5",
        tokens=[piece.piece for piece in model.pieces],
        scores=[piece.score for piece in model.pieces],
        token_type=[piece.type for piece in model.pieces],
        precompiled_charsmap=np.frombuffer(model.normalizer_spec.precompiled_charsmap, np.int8),
        add_space_prefix=True,
        remove_extra_whitespaces=True,
        eos_token_id=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    for text in ("  the \ufb01ne   cats\u2460 ", "a 你好 mat", AWKWARD):
        assert tokenizer.encode(text) == original.encode(text, add_eos=True)
    assert tokenizer.decode(tokenizer.encode("the  \ufb01n")) == "the fin"
    with pytest.raises(ModelError, match="damaged"):
        build(PIECES, model="t5", precompiled_charsmap=[255] * 9)


@lossless
def test_decoding_gives_the_text_back(metadata):
    tokenizer = build(metadata)

    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.just(AWKWARD))
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text)) == text

    check()


def test_an_unknown_split_is_refused_and_an_absent_one_warns_once():
    with pytest.raises(ModelError, match="'mystery'"):
        build(BPE, pre="mystery")
    with pytest.warns(PrismWarning, match="quality may drop") as caught:
        tokenizer = build(BPE, pre=None)
        assert tokenizer.encode("a") == tokenizer.encode("a") == [97]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("metadata", "settings", "expected"),
    [
        (BPE, {"add_bos_token": True}, [317]),
        (BPE, {"add_bos_token": None}, []),
        (BPE, {"add_bos_token": None, "pre": "llama-bpe"}, [317]),
        (BPE, {"add_bos_token": False, "pre": "llama-bpe"}, []),
        (BPE, {"add_bos_token": True, "bos_token_id": 2**32 - 1}, []),
        (BPE, {"add_eos_token": True}, [319]),
        (GEMMA4, {}, [1]),
        (PIECES, {}, [1]),
        (PIECES, {"add_bos_token": False}, []),
        (PIECES, {"add_eos_token": True}, [1, 2]),
    ],
)
def test_the_file_says_which_tokens_are_added(metadata, settings, expected):
    tokenizer = build(metadata, **settings)
    assert tokenizer.encode("") == expected
    assert tokenizer.encode("", add_special=False) == []


def test_a_space_goes_before_the_text_and_after_each_special_token():
    assert entries(PIECES, "a</s>a", True) == ["▁a", "</s>", "▁a"]
    assert entries(PIECES, "a</s>a", True, add_space_prefix=False) == ["a", "</s>", "a"]


def test_only_a_full_decode_drops_the_added_space():
    tokens = build(PIECES).encode("a a")
    assert build(PIECES).decode(tokens) == "a a"
    assert "".join(map(build(PIECES).decoder().push, tokens)) == " a a"
    assert build(PIECES, add_space_prefix=False).decode(tokens) == " a a"


def test_llama3_takes_a_word_that_is_a_token_whole():
    metadata = with_tokens(BPE, NORMAL, "xyz")
    assert entries(metadata, "xyz", pre="llama-bpe") == ["xyz"]
    assert entries(metadata, "xyz") == ["x", "y", "z"]


def test_text_is_composed_where_the_original_tokenizer_does():
    assert entries(BPE, "e\u0301", pre="qwen2") == [spell("é".encode())]
    assert len(entries(BPE, "e\u0301", pre="qwen2", **{"normalizer.nfc": False})) == 3


@lossless
def test_control_spellings_need_parsing_and_user_defined_ones_do_not(metadata):
    metadata = with_tokens(with_tokens(metadata, USER_DEFINED, "<t>", "<t>>"), CONTROL, "<|c|>")
    plain, parsed = (entries(metadata, "<t>><|c|><t>", parse) for parse in (False, True))
    assert parsed == ["<t>>", "<|c|>", "<t>"]
    assert (plain[0], plain[-1]) == ("<t>>", "<t>")
    assert "<|c|>" not in plain


def test_control_tokens_are_printed_only_on_request():
    tokenizer = build(with_tokens(with_tokens(BPE, USER_DEFINED, "<é>"), UNUSED, "[PAD]"))
    assert tokenizer.decode([318, 97, 320, 321]) == "a<é>"
    assert tokenizer.decode(np.array([318, 97]), special=True) == "<|im_start|>a"
    assert tokenizer.piece(318) == b"<|im_start|>"


@lossless
@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
def test_odd_entries_shift_no_ids_and_decode_to_their_bytes(metadata, kind):
    first = len(metadata["tokenizer.ggml.tokens"])
    odd = with_tokens(metadata, kind, "\udcff\udc80", "", "\0", "a", "a b")
    tokenizer = build(with_tokens(odd, CONTROL, "<last>"))
    pieces = [tokenizer.piece(token) for token in range(first, first + 5)]
    assert pieces == [b"\xff\x80", b"", b"\0", b"a", b"a b"]
    assert tokenizer.encode("<last>", False, True) == [first + 5]
    assert tokenizer.decode(tokenizer.encode("ab\0c")).replace(" ", "") == "ab\0c"


def test_a_character_without_byte_tokens_is_unknown_or_refused():
    metadata = sentence_piece_vocabulary(byte_tokens=False)
    assert entries(metadata, "a你") == ["▁a", "<unk>"]
    kinds = [CONTROL, *metadata["tokenizer.ggml.token_type"][1:]]
    with pytest.raises(RequestError, match="你"):
        build(metadata, token_type=kinds).encode("a你")


def test_a_byte_without_a_token_is_unknown_or_refused_unless_the_original_drops_it():
    tokens = [
        "<none>" if entry == spell(b"\xe4") else entry for entry in BPE["tokenizer.ggml.tokens"]
    ]
    with pytest.raises(RequestError, match="cannot spell '你'"):
        build(BPE, tokens=tokens).encode("é a你b")
    assert build(BPE, tokens=tokens, unknown_token_id=317).encode("你") == [317, 0xBD, 0xA0]
    assert build(BPE, tokens=tokens, unknown_token_id=317, pre="smollm").encode("你") == [
        0xBD,
        0xA0,
    ]


def test_end_tokens_are_found_by_id_and_by_name_and_never_printed():
    names = ["<|eot_id|>", "<|eom_id|>", "<|end|>", "<|end_of_text|>", "<end_of_turn>", "<eos>"]
    tokenizer = build(
        with_tokens(BPE, NORMAL, *names, "<turn|>", "<|tool_response>"),
        eot_token_id=5,
        eom_token_id=6,
    )
    assert tokenizer.end_tokens == {5, 6, 317, *range(319, 328)}
    assert tokenizer.decode(range(319, 328)) == ""


def test_a_channel_end_does_not_end_a_gpt_oss_reply():
    tokenizer = build(with_tokens(BPE, CONTROL, "<|end|>", "<|return|>", "<|call|>"))
    assert tokenizer.end_tokens == {317, 319, 321, 322}


def test_gpt_oss_channel_marks_are_printed_but_plain_text_cannot_spell_them():
    tokenizer = build(with_tokens(BPE, CONTROL, "<|end|>", "<|return|>", "<|call|>", "<|channel|>"))
    assert tokenizer.decode([323, 97, 320, 321]) == "<|channel|>a<|end|>"
    assert max(tokenizer.encode("<|channel|><|end|>")) < 320


@pytest.mark.parametrize("name", [None, "none", "no_vocab", "test"])
def test_a_file_without_a_vocabulary_works_on_ids(name):
    tokenizer = build({}, model=name)
    assert (len(tokenizer), tokenizer.bos, tokenizer.eos) == (0, None, None)
    assert tokenizer.decode([1, 2]) == tokenizer.decoder().push(3) == ""
    with pytest.raises(RequestError, match="token ids"):
        tokenizer.encode("a")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "rwkv"}, "'rwkv'"),
        ({"tokens": None, "token_type": None}, "no tokens"),
        ({"token_type": [1]}, "1 values for 320 tokens"),
        ({"merges": None}, "merges"),
        ({"merges": ["H ello"]}, "'ello'"),
    ],
)
def test_an_unusable_vocabulary_is_refused(settings, cause):
    with pytest.raises(ModelError, match=cause):
        build(BPE, **settings)


@pytest.mark.parametrize(
    ("method", "argument", "cause"),
    [
        ("encode", "a\ud800", "surrogate"),
        ("encode", b"a", "bytes"),
        ("decode", [320], "320"),
        ("decode", [-1], "-1"),
        ("decode", [1.0], "integer"),
        ("decode", 1, "list"),
        ("piece", 320, "320"),
    ],
)
def test_bad_input_is_refused(method, argument, cause):
    with pytest.raises(RequestError, match=cause):
        getattr(build(BPE), method)(argument)


@lossless
def test_threads_share_a_tokenizer(metadata):
    tokenizer = build(metadata)
    texts = [f"{number} {AWKWARD}" for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == list(map(tokenizer.encode, texts))
