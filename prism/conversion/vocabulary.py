"""Writes a checkpoint's tokenizer and chat templates as GGUF metadata."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUFWriter, SpecialVocab, TokenType

from prism.conversion import layout
from prism.conversion.checkpoint import as_settings, read_json, reading, require, unsupported
from prism.conversion.splits import identify_split
from prism.errors import ModelError
from prism.gguf import Metadata
from prism.text.splits import SPLITS
from prism.text.vocabulary import BYTE_ENTRIES, SPACE

# With no handler, the package's remarks on sentence pairs, which we never use, go to stderr.
logging.getLogger("gguf.vocab").addHandler(logging.NullHandler())

Json = Mapping[str, Any]

# Some tokenizers do not mark all their control tokens as special.
_CONTROL = re.compile("<[|\uff5c].*[|\uff5c]>|<pad>|<mask>|<unused.*>")
_SPLIT_AT_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


class _Token(NamedTuple):
    text: str
    type: int
    score: float = -1000.0


def write_vocabulary(writer: GGUFWriter, folder: Path, size: int) -> None:
    """Write `size` tokens, one for each row of the embeddings."""
    try:
        _write_vocabulary(writer, folder, size)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"The tokenizer files in {folder} are damaged: {error!r}") from error


def _write_vocabulary(writer: GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read_json(folder / layout.TOKENIZER)
    config = as_settings(read_json(folder / layout.TOKENIZER_CONFIG))
    model = tokenizer.get("model", {})
    has_sentencepiece = (folder / layout.SENTENCEPIECE).exists()
    if not tokenizer and not has_sentencepiece:
        raise unsupported(f"a checkpoint without {layout.TOKENIZER} or {layout.SENTENCEPIECE}")

    # Old files do not name their model's type.
    is_word_piece = "max_input_chars_per_word" in model
    require(model, type="WordPiece" if is_word_piece else "BPE")
    has_scores = not tokenizer or bool(model.get("byte_fallback"))
    is_byte_level = not (is_word_piece or has_scores)
    special = SpecialVocab(folder, load_merges=is_byte_level, n_vocab=size)
    if is_word_piece:
        tokens = _write_word_piece(writer, tokenizer, config)
        # Many configs leave these to the defaults of transformers.
        roles = {"bos": "[CLS]", "sep": "[SEP]", "unk": model["unk_token"]}
        for role, text in roles.items():
            if text in model["vocab"]:
                special.special_token_ids[role] = model["vocab"][text]
    elif is_byte_level:
        tokens = _write_byte_level(writer, tokenizer)
        special.add_special_token.setdefault("bos", False)
    else:
        tokens, adds_space = (
            _read_sentencepiece(folder / layout.SENTENCEPIECE)
            if has_sentencepiece
            else _recover_sentencepiece(tokenizer)
        )
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(config.flag("add_prefix_space", adds_space))

    rows = _rows(tokens, _added_tokens(folder, tokenizer, config), size)
    writer.add_token_list([token.text for token in rows])
    writer.add_token_types([int(token.type) for token in rows])
    if has_scores:
        writer.add_token_scores([token.score for token in rows])
    if (cleans := config.flag("clean_up_tokenization_spaces", None)) is not None:
        writer.add_bool("tokenizer.ggml.clean_spaces", cleans)
    special.add_to_gguf(writer, quiet=True)


def _rows(
    tokens: dict[int, _Token], added: Iterator[tuple[int, _Token]], size: int
) -> list[_Token]:
    for id, token in added:
        if id not in tokens or tokens[id].type != TokenType.UNKNOWN:
            tokens[id] = token
    for id, token in tokens.items():
        # Plain text never gives a control token. Gemma 3 has one for images, and no row for it.
        if id >= size and token.type != TokenType.CONTROL:
            raise ModelError(f"The token {token.text!r} lies beyond the model's {size} embeddings.")
    return [tokens.get(id) or _Token(f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]


def _write_word_piece(writer: GGUFWriter, tokenizer: Json, config: Metadata) -> dict[int, _Token]:
    model, normalizer = tokenizer["model"], tokenizer["normalizer"] or {"type": None}
    require(model, continuing_subword_prefix="##", max_input_chars_per_word=100)
    require(normalizer, type="BertNormalizer", clean_text=True, handle_chinese_chars=True)
    require(tokenizer, pre_tokenizer={"type": "BertPreTokenizer"})
    # Where the two files differ, transformers goes by the config.
    lowercase = config.flag("do_lower_case", normalizer["lowercase"])
    strip_accents = config.flag("strip_accents", normalizer["strip_accents"])
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    if strip_accents is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)
    return {
        id: _Token(text[2:] if text.startswith("##") else SPACE + text, TokenType.NORMAL)
        for text, id in model["vocab"].items()
    }


def _write_byte_level(writer: GGUFWriter, tokenizer: Json) -> dict[int, _Token]:
    model = tokenizer["model"]
    tokens = {id: _Token(text, TokenType.NORMAL) for text, id in model["vocab"].items()}
    normalizers = {step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")}
    if normalizers - {"NFC"}:
        raise unsupported(f"a tokenizer with the normalizers {sorted(normalizers)!r}")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise unsupported("a tokenizer that marks the parts of words")
    name = identify_split(tokenizer.get("pre_tokenizer"), bool(model.get("ignore_merges")))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    if normalizers or SPLITS[name].composes:
        writer.add_bool("tokenizer.ggml.normalizer.nfc", bool(normalizers))
    return tokens


def _read_sentencepiece(path: Path) -> tuple[dict[int, _Token], bool]:
    """The tokens, and whether a space goes before the text."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    with reading(path, DecodeError):
        model = ModelProto.FromString(path.read_bytes())
    normalizer = model.normalizer_spec
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise unsupported("a SentencePiece tokenizer that is not of the BPE kind")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise unsupported("a SentencePiece tokenizer that normalises text")
    # GGUF numbers its token types as SentencePiece does.
    tokens = (_Token(piece.piece, piece.type, piece.score) for piece in model.pieces)
    return dict(enumerate(tokens)), normalizer.add_dummy_prefix


def _recover_sentencepiece(tokenizer: Json) -> tuple[dict[int, _Token], bool]:
    """The same from a `tokenizer.json` alone. The earlier a merge, the higher its token's score."""
    model = tokenizer["model"]
    steps = [
        *_steps(tokenizer.get("normalizer"), "normalizers"),
        *_steps(tokenizer.get("pre_tokenizer"), "pretokenizers"),
    ]
    # Gemma splits at spaces after it has replaced them all, which does nothing.
    kinds = {step["type"] for step in steps if step != _SPLIT_AT_SPACES}
    if kinds not in ({"Metaspace"}, {"Replace"}, {"Prepend", "Replace"}):
        raise unsupported(f"a tokenizer with byte fallback and the steps {sorted(kinds)!r}")
    adds_space = "Prepend" in kinds or steps[0].get("prepend_scheme") in ("first", "always")

    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        ranks.setdefault("".join(merge).replace(" ", ""), len(ranks))
    tokens = {}
    for text, id in model["vocab"].items():
        kind = TokenType.BYTE if text in BYTE_ENTRIES else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == model.get("unk_token") else kind
        tokens[id] = _Token(text, kind, -float(ranks.get(text, len(ranks))))
    return tokens, adds_space


def _added_tokens(folder: Path, tokenizer: Json, config: Json) -> Iterator[tuple[int, _Token]]:
    """Three files may list them. The later ones say more."""
    added = {id: {"content": text} for text, id in read_json(folder / layout.ADDED_TOKENS).items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", ())}
    added |= {int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()}
    for id, entry in added.items():
        text = entry["content"]
        if entry.get("special") or _CONTROL.fullmatch(text):
            yield id, _Token(text, TokenType.CONTROL)
        else:
            yield id, _Token(text.replace(SPACE, " "), TokenType.USER_DEFINED)


def _steps(stage: Json | None, key: str) -> list[Json]:
    """A stage of a tokenizer is absent, one step, or a sequence of steps under `key`."""
    return list(stage.get(key, [stage])) if stage else []
