"""Checks what a caller asks of a model, and makes jobs of it. Any thread may do so."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prism.architectures import Decoder
from prism.engine.capacity import Capacity
from prism.engine.constraints import Grammars
from prism.engine.generation import Generation, Reply
from prism.engine.jobs import Embedding, Scoring
from prism.engine.options import Settings, flag, number, settle, split_chat_options
from prism.engine.pooling import choose_pooling
from prism.errors import ContextError, ModelError, RequestError
from prism.gguf import Metadata
from prism.text import ChatTemplate, Grammar, Reader, Tokenizer, Turn, plain_reader

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer]
Messages: TypeAlias = Sequence[Mapping[str, Any]]


class Intake:
    def __init__(
        self,
        decoder: Decoder,
        metadata: Metadata,
        tokenizer: Tokenizer,
        chat_template: str | None,
        capacity: Capacity,
    ) -> None:
        if len(tokenizer) > decoder.vocabulary:
            raise ModelError(
                f"the vocabulary has {len(tokenizer)} tokens, "
                f"but the weights only {decoder.vocabulary}"
            )
        self._decoder, self._metadata, self._tokenizer = decoder, metadata, tokenizer
        self.template = ChatTemplate(metadata, tokenizer, chat_template)
        self._grammars = Grammars(tokenizer, decoder.vocabulary, capacity.take)
        self._capacity = capacity

    def tokens(self, prompt: Any, room: int | None = None) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            if room is not None:
                tokenizer.require_room(prompt, room)
            tokens = tokenizer.encode(prompt, parse_special=True)
            # A prompt that was formatted by hand may spell out the BOS that was just added.
            doubled = tokenizer.adds_bos and tokens[:2] == [tokenizer.bos] * 2
            return tokens[doubled:]
        if not is_list(prompt):
            raise RequestError(
                f"a prompt is text or a list of token ids, not {type(prompt).__name__}"
            )
        last = self._decoder.vocabulary - 1
        return [
            token
            if type(token) is int and 0 <= token <= last
            else number("a token id", token, int, 0, last)
            for token in prompt
        ]

    def completion(
        self, prompt: Any, options: Mapping[str, Any], streamed: bool, queued: bool = False
    ) -> Generation:
        """A `queued` prompt waits behind others of its batch, whose grammar has been checked."""
        tokens = self.tokens(prompt, self._decoder.context)
        self._require_logits()
        settings = self._settle(options)
        reader = plain_reader(self._tokenizer, settings.stop)
        return self._generation(
            tokens, len(tokens), settings, settings.grammar, reader, streamed, queued
        )

    def turn(
        self, messages: Messages, options: Mapping[str, Any], room: int | None = None
    ) -> tuple[Turn, Settings]:
        shared, framing = split_chat_options(options)
        settings = self._settle(shared)
        return self.template.turn(messages, room=room, answer=settings.grammar, **framing), settings

    def chat(self, messages: Messages, options: Mapping[str, Any], streamed: bool) -> Generation:
        self._require_logits()
        turn, settings = self.turn(messages, options, self._decoder.context)
        reader = turn.reader(settings.stop)
        return self._generation(
            turn.tokens, turn.reply_start, settings, turn.grammar, reader, streamed
        )

    def scoring(self, prompt: Any, start: int) -> Scoring:
        tokens = self.tokens(prompt, self._decoder.context)
        self._require_logits()
        self._check_length(tokens, most=self._decoder.context)
        start = number("start", start, int, 0, len(tokens) - 1)
        return Scoring(tokens, start, self._decoder.vocabulary)

    def embeddings(
        self, texts: Sequence[Any], pooling: str | None, normalize: bool, truncate: bool
    ) -> tuple[list[Embedding], str]:
        """The jobs, and the kind of pooling that they use."""
        if self._decoder.embedding_width is None:
            raise ModelError("this model generates text: with no pooling type, it cannot embed")
        self._decoder.require_unchanged()
        kind = choose_pooling(pooling, self._decoder.pooling_type)
        normalize, truncate = flag("normalize", normalize), flag("truncate", truncate)
        room = None if truncate else self._decoder.context
        fitted = (self._fit(self.tokens(x, room), n, truncate) for n, x in enumerate(texts, 1))
        return [Embedding(tokens, kind, normalize) for tokens in fitted], kind

    def _generation(
        self,
        tokens: list[int],
        reply_start: int,
        settings: Settings,
        grammar: Grammar | None,
        reader: Reader,
        streamed: bool,
        queued: bool = False,
    ) -> Generation:
        context = self._decoder.context
        if grammar and settings.ignore_eos:
            raise RequestError(f"ignore_eos would leave {grammar.subject} no way to end")
        constraint = self._grammars.start(grammar, queued) if grammar else None
        self._check_length(tokens, most=context - 1)
        if settings.max_tokens < 0:
            length = self._capacity.longest(context - 1) + 1  # The last token is never read.
        else:
            length = min(context, len(tokens) + settings.max_tokens)
            self._capacity.require(length - 1, "the prompt and max_tokens")
        reply = Reply(
            reader,
            self._tokenizer.end_tokens,
            max_tokens=length - len(tokens),
            start=min(reply_start, len(tokens) - 1),
            constraint=constraint,
        )
        return Generation(tokens, settings, reply, streamed)

    def _settle(self, options: Mapping[str, Any]) -> Settings:
        return settle(options, self._metadata, self._decoder.vocabulary)

    def _fit(self, tokens: list[int], place: int, truncate: bool) -> list[int]:
        context = self._decoder.context
        if not tokens:
            raise RequestError(f"text {place} is empty")
        if len(tokens) > context and not truncate:
            raise ContextError(
                f"text {place} has {len(tokens)} tokens, but the context holds {context}; "
                "split it, or ask to truncate"
            )
        self._capacity.require(min(len(tokens), context), f"text {place}")
        if len(tokens) > context and tokens[-1] in self._tokenizer.end_tokens:
            return [*tokens[: context - 1], tokens[-1]]
        return tokens[:context]

    def _require_logits(self) -> None:
        if self._decoder.is_encoder:
            raise ModelError("this model is an encoder: it can embed text, but not generate")
        self._decoder.require_unchanged()

    def _check_length(self, tokens: list[int], most: int) -> None:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) > most:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, which leaves no room in a context of "
                f"{self._decoder.context}; shorten it or raise the context"
            )
        self._capacity.require(len(tokens), "the prompt")


def is_batch(value: Any) -> bool:
    return is_list(value) and any(isinstance(x, str) or is_list(x) for x in value)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )
