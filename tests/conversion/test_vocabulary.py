"""A converted vocabulary must give the ids that the checkpoint's own tokenizer gives."""

import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, models, normalizers, processors
from tokenizers import Tokenizer as Original
from tokenizers import pre_tokenizers as pre

from prism.conversion import convert
from prism.errors import ModelError
from prism.gguf import read_gguf
from prism.text import Tokenizer
from tests.conversion.checkpoints import byte_level_tokenizer, word_piece_tokenizer, write_json

TEXT = "hi hi, abc bca  the cat sat 12 é"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def splitting(pattern):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), to_bytes])


@pytest.fixture
def converted(checkpoint, tmp_path):
    def converted(tokenizer=None):
        if tokenizer:
            tokenizer.save(str(checkpoint / "tokenizer.json"))
        return read_gguf(convert(checkpoint, tmp_path / "out.gguf")).metadata

    return converted


@pytest.mark.parametrize("adds_bos", [False, True])
def test_byte_level_tokens(converted, adds_bos):
    original = byte_level_tokenizer()
    original.normalizer = normalizers.NFC()
    if adds_bos:
        original.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 258)])
    metadata, text = converted(original), f"{TEXT} e\u0301<think>"
    assert Tokenizer(metadata).encode(text) == original.encode(text).ids
    types = [TokenType(kind).name for kind in metadata["tokenizer.ggml.token_type"][257:]]
    assert types == ["NORMAL", "CONTROL", "CONTROL", "USER_DEFINED", "CONTROL", "UNUSED", "UNUSED"]
    assert metadata["tokenizer.ggml.eos_token_id"] == 259


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "whole_words"),
    [
        ("gpt-2", pre.ByteLevel(add_prefix_space=False), False),
        ("smollm", pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]), False),
        ("llama-bpe", splitting(LLAMA3), True),
        ("dbrx", splitting(LLAMA3), False),
        ("qwen2", splitting(QWEN2), False),
        ("tekken", splitting(TEKKEN), True),
    ],
)
def test_the_split_is_known_by_what_it_does(converted, name, pre_tokenizer, whole_words):
    original = byte_level_tokenizer()
    original.pre_tokenizer, original.model.ignore_merges = pre_tokenizer, whole_words
    assert converted(original)["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("pre_tokenizer", splitting(QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,2}|"))),
        ("pre_tokenizer", splitting(QWEN2.replace("(?i:", "(?:"))),
        ("pre_tokenizer", splitting(QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+"))),
        ("pre_tokenizer", pre.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre.Whitespace()),
        ("normalizer", normalizers.Lowercase()),
        ("model", models.WordPiece({"a": 0})),
    ],
)
def test_another_kind_of_tokenizer_is_refused(converted, part, value):
    original = byte_level_tokenizer()
    setattr(original, part, value)
    with pytest.raises(ModelError, match="Use a GGUF"):
        converted(original)


def test_tokens_without_embeddings_are_refused(converted):
    original = byte_level_tokenizer()
    original.add_tokens(["<a>", "<b>", "<c>"])
    with pytest.raises(ModelError, match="'<c>' lies beyond the model's 264"):
        converted(original)


def test_a_control_token_without_an_embedding_is_left_out(converted):
    original = byte_level_tokenizer()
    original.add_special_tokens(["<a>", "<b>", "<image>"])
    assert converted(original)["tokenizer.ggml.tokens"][-1] == "<b>"


@pytest.mark.parametrize(
    ("lowercase", "strip_accents"), [(True, None), (False, None), (True, False)]
)
def test_word_pieces(converted, checkpoint, lowercase, strip_accents):
    original = word_piece_tokenizer(lowercase=lowercase, strip_accents=strip_accents)
    write_json(checkpoint / "tokenizer_config.json", {})
    text = "Cats, cats cé[SEP]cex ## s"
    assert Tokenizer(converted(original)).encode(text, True, True) == original.encode(text).ids


def test_a_tokenizer_of_the_wrong_shape_is_refused(converted, checkpoint):
    write_json(checkpoint / "tokenizer.json", {"model": {"type": "BPE", "vocab": 3}})
    with pytest.raises(ModelError, match=r"tokenizer files .* damaged"):
        converted()


def train_sentencepiece(checkpoint, **changes):
    model = io.BytesIO()
    options = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 5),
        model_writer=model,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
        **options | changes,
    )
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("adds_space", [False, True])
def test_sentencepiece_tokens(converted, checkpoint, adds_space):
    original = train_sentencepiece(checkpoint, add_dummy_prefix=adds_space)
    write_json(checkpoint / "added_tokens.json", {"<|end|>": 50})
    tokens = Tokenizer(converted()).encode(f"{TEXT}<|end|>", parse_special=True)
    assert tokens == [*original.encode(TEXT, add_bos=True), 50]


@pytest.mark.parametrize("change", [{"model_type": "unigram"}, {"normalization_rule_name": "nfkc"}])
def test_another_kind_of_sentencepiece_is_refused(converted, checkpoint, change):
    train_sentencepiece(checkpoint, **change)
    with pytest.raises(ModelError, match=r"SentencePiece .* Use a GGUF"):
        converted()


@pytest.mark.parametrize("merges", [[("a", "b"), ("b", "c")], [("b", "c"), ("a", "b")]])
@pytest.mark.parametrize("like_gemma", [False, True])
def test_sentencepiece_scores_are_recovered_from_merges(converted, merges, like_gemma):
    entries = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "bc"]
    vocabulary = {entry: token for token, entry in enumerate(entries)}
    original = Original(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    original.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    if like_gemma:
        original.normalizer = normalizers.Replace(" ", "▁")
        original.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokens = Tokenizer(converted(original)).encode(TEXT, add_special=False)
    assert tokens == original.encode(TEXT).ids


def test_chat_templates(converted, checkpoint):
    config = checkpoint / "tokenizer_config.json"
    write_json(config, json.loads(config.read_text()) | {"chat_template": "inline"})
    assert converted()["tokenizer.chat_template"] == "inline"

    write_json(config, {"eos_token": "</s>"})
    (checkpoint / "chat_template.jinja").write_text("plain")
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    metadata = converted()
    assert metadata["tokenizer.chat_template"] == "plain"
    assert metadata["tokenizer.chat_template.tool_use"] == "tools"
