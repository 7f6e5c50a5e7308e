"""The tokenizer's endpoints. OpenAI has none, so they take both llama.cpp's and vLLM's names."""

from typing import Any

from pydantic import AliasChoices, Field

import prism
from prism.protocol import Body, Json


class TokenizeBody(Body):
    text: str = Field(validation_alias=AliasChoices("content", "prompt"), max_length=1_000_000)
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True, max_length=1_000_000)


def tokenize(model: prism.Model, body: Json) -> Json:
    asked = TokenizeBody.read(body)
    # vLLM, whose clients say "prompt", adds a BOS unless told not to. llama.cpp does not.
    add_special = "prompt" in body if asked.add_special is None else asked.add_special
    tokens: list[Any] = model.tokenizer.encode(asked.text, add_special, asked.parse_special)
    if asked.with_pieces:
        tokens = [{"id": x, "piece": _text_or_bytes(model.tokenizer.piece(x))} for x in tokens]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}


def detokenize(model: prism.Model, body: Json) -> Json:
    text = model.tokenizer.decode(DetokenizeBody.read(body).tokens, special=True)
    return {"content": text, "prompt": text}


def describe(model: prism.Model) -> Json:
    """With this, lm-eval needs no tokenizer of its own."""
    tokenizer = model.tokenizer
    marks = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return {
        name: None if token is None else tokenizer.decode([token], special=True)
        for name, token in marks.items()
    } | {"chat_template": model.metadata.get("tokenizer.chat_template")}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
