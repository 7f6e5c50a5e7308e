"""One generation, as an entry of a reply's `choices`: whole, or a piece at a time."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import cached_property
from itertools import accumulate, count
from typing import Any, ClassVar, Protocol

import prism
from prism.protocol.bodies import Json

LEAST_LOGPROB = -9999.0
"""What OpenAI writes for a token that is all but impossible, since JSON has no infinity."""


class Choice(Protocol):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    async def complete(self) -> tuple[Json, prism.Usage]: ...

    async def stream(self) -> AsyncIterator[prism.Piece]:
        """Refuses bad input now, and starts no work until the first piece is asked for."""

    def deltas(self, piece: prism.Piece) -> list[Json]: ...


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: prism.Model, messages: Any, options: Json) -> None:
        self._model, self._messages, self._options = model, messages, options
        self._call_numbers = count()
        self._opened = False

    async def complete(self) -> tuple[Json, prism.Usage]:
        reply = await self._model.achat(self._messages, **self._options)
        message = reply.message | {"refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        logprobs = self._logprobs(reply.logprobs)
        choice = {"message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}
        return choice, reply.usage

    async def stream(self) -> AsyncIterator[prism.Piece]:
        return await self._model.achat(self._messages, stream=True, **self._options)

    def deltas(self, piece: prism.Piece) -> list[Json]:
        """As OpenAI does, it gives the role and the finish reason chunks of their own."""
        deltas = [] if self._opened else [_delta({"role": "assistant", "content": ""})]
        self._opened = True
        added = {key: value for key, value in piece.message.items() if value and key != "role"}
        for call in added.get("tool_calls", ()):
            call["index"] = next(self._call_numbers)
        if added or piece.logprobs:
            deltas.append(_delta(added, logprobs=self._logprobs(piece.logprobs)))
        if piece.finish_reason:
            deltas.append(_delta({}, finish_reason=piece.finish_reason))
        return deltas

    def _logprobs(self, logprobs: list[prism.Logprob] | None) -> Json | None:
        if logprobs is None:
            return None
        content = [
            self._token(x.token, x.logprob)
            | {"top_logprobs": [self._token(*other) for other in x.top.items()]}
            for x in logprobs
            if x.token not in self._model.tokenizer.end_tokens
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = _bytes(self._model.tokenizer, token)
        return {"token": _spell(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: prism.Model, prompt: "Prompt", options: Json, echo: bool) -> None:
        self._model, self._prompt, self._options, self._echo = model, prompt, options, echo
        self._decoder, self._written = model.tokenizer.decoder(), 0

    async def complete(self) -> tuple[Json, prism.Usage]:
        completion = await self._model.agenerate(self._prompt.given, **self._options)
        return self._describe(completion), completion.usage

    async def stream(self) -> AsyncIterator[prism.Piece]:
        return await asyncio.to_thread(self._model.astream, self._prompt.given, **self._options)

    def deltas(self, piece: prism.Piece) -> list[Json]:
        delta = self._describe(piece)
        return [delta] if any(delta.values()) else []

    def _describe(self, part: prism.Piece | prism.Completion) -> Json:
        echo, self._echo = self._echo, False
        return {
            "text": self._prompt.text + part.text if echo else part.text,
            "logprobs": None if part.logprobs is None else self._logprobs(part, echo),
            "finish_reason": part.finish_reason,
        }

    def _logprobs(self, part: prism.Piece | prism.Completion, echo: bool) -> Json:
        scores: list[prism.Logprob | None] = [*(part.logprobs or ())]
        tokens = part.tokens
        *places, self._written = _offsets(map(self._decoder.push, tokens), self._written)
        offsets = [len(self._prompt.text) + place for place in places]
        if echo:  # Nothing predicts the first token.
            scores = [None, *(part.prompt_logprobs or ()), *scores]
            tokens, offsets = self._prompt.tokens + tokens, self._prompt.offsets() + offsets
        return {
            "tokens": list(map(self._spelling, tokens)),
            "token_logprobs": [x and max(x.logprob, LEAST_LOGPROB) for x in scores],
            "top_logprobs": [x and self._top(x) for x in scores],
            "text_offset": offsets,
        }

    def _top(self, score: prism.Logprob) -> dict[str, float]:
        """Where two tokens are spelled alike, the likelier one stays."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top.items(), (score.token, score.logprob)):
            top.setdefault(self._spelling(token), max(logprob, LEAST_LOGPROB))
        return top

    def _spelling(self, token: int) -> str:
        return _spell(_bytes(self._model.tokenizer, token))


class Prompt:
    """A text or token ids. The other form is made only for an echo or for logprobs."""

    def __init__(self, model: prism.Model, given: Any) -> None:
        self.given, self._model, self._tokenizer = given, model, model.tokenizer

    @cached_property
    def tokens(self) -> list[int]:
        return self._model.tokenize(self.given)

    @cached_property
    def text(self) -> str:
        return self.given if isinstance(self.given, str) else "".join(self._spell(self.tokens))

    def offsets(self) -> list[int]:
        """Where each token starts in the text. A BOS that was added takes no room."""
        first = _spell(_bytes(self._tokenizer, self.tokens[0]))
        added = self.tokens[0] == self._tokenizer.bos and not self.text.startswith(first)
        return [0] * added + _offsets(self._spell(self.tokens[added:]), 0)[:-1]

    def _spell(self, tokens: list[int]) -> Iterable[str]:
        return map(self._tokenizer.decoder(continuation=False, special=True).push, tokens)


def _delta(delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _offsets(texts: Iterable[str], start: int) -> list[int]:
    return list(accumulate(map(len, texts), initial=start))


def _bytes(tokenizer: prism.Tokenizer, token: int) -> bytes:
    """A model may score more tokens than its vocabulary spells."""
    return tokenizer.piece(token) if token < len(tokenizer) else b""


def _spell(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that such tokens stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
