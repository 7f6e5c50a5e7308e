"""A model behind OpenAI's endpoints."""

import asyncio
import base64
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import TypeAlias
from weakref import WeakSet

import prism
from prism.protocol.bodies import ChatBody, CompletionBody, EmbeddingBody, GenerationBody, Json
from prism.protocol.choices import ChatChoice, Choice, Prompt, TextChoice
from prism.protocol.concurrency import merge, together

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
COMPLETION_TOKENS = 16
"""OpenAI's default for `max_tokens`, on that endpoint alone."""
_CONSTRAINTS = {"schema", "regex", "grammar"}

Chunks: TypeAlias = AsyncGenerator[list[Json], None]
"""A streamed reply, in bursts."""


class Service:
    def __init__(self, model: prism.Model, name: str, defaults: Json) -> None:
        """`defaults` are the options of a generation whose request leaves them unset."""
        self.model, self.name, self.defaults = model, name, defaults
        self.tokens = Counter(prompt=0, cached=0, completion=0)
        """Of all the requests that have finished."""
        self._merges: WeakSet[object] = WeakSet()
        plain = {key: x for key, x in defaults.items() if key in prism.Options.__annotations__}
        self._text_defaults = {"max_tokens": COMPLETION_TOKENS} | plain
        if plain:
            model.stream([0], **plain).close()  # A bad one is refused now, not at each request.

    async def answer(self, url: str, body: Json) -> Json | Chunks:
        """Bad input is refused here, even if the reply is a stream."""
        if url == CHAT:
            chat = ChatBody.read(body)
            options = _each_choice(self.defaults, chat)
            chats = [ChatChoice(self.model, chat.messages, x) for x in options]
            return await self._generate(chat, chats)
        if url == COMPLETIONS:
            text = CompletionBody.read(body)
            options = _each_choice(self._text_defaults, text)
            prompts = [Prompt(self.model, x) for x in text.prompts()]
            texts = [TextChoice(self.model, x, y, text.echo) for x in prompts for y in options]
            return await self._generate(text, texts)
        if url == EMBEDDINGS:
            return await self._embed(EmbeddingBody.read(body))
        raise prism.RequestError(f"url must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}")

    async def _generate(self, body: GenerationBody, choices: Sequence[Choice]) -> Json | Chunks:
        kind = choices[0]
        head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": self.name,
        }
        if body.stream:
            streams = await together(choice.stream() for choice in choices)
            return self._chunks(head, body, choices, streams)
        entries, usages = zip(*await together(x.complete() for x in choices), strict=True)
        numbered = [{"index": index} | entry for index, entry in enumerate(entries)]
        return head | {"choices": numbered, "usage": self._usage(usages, body.n)}

    async def _chunks(
        self,
        head: Json,
        body: GenerationBody,
        choices: Sequence[Choice],
        streams: Sequence[AsyncIterator[prism.Piece]],
    ) -> Chunks:
        usages: dict[int, prism.Usage] = {}
        if body.stream_options.include_usage:
            head = head | {"usage": None}
        self._merges.add(bursts := merge(streams, self._pause))
        async with aclosing(bursts):
            async for burst in bursts:
                usages |= {index: piece.usage for index, piece in burst if piece.usage}
                yield [
                    head | {"choices": [{"index": index} | delta]}
                    for index, piece in burst
                    for delta in choices[index].deltas(piece)
                ]
        usage = self._usage([usages[index] for index in range(len(choices))], body.n)
        if body.stream_options.include_usage:
            yield [head | {"choices": [], "usage": usage}]

    def _pause(self) -> float:
        """Each write to a client takes the GIL and a core from the engine, so tokens share one."""
        return min(0.04 + 0.01 * len(self._merges), 0.25)

    def _usage(self, usages: Sequence[prism.Usage], n: int) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt = sum(usage.prompt_tokens for usage in usages[::n])
        cached = sum(usage.cached_tokens for usage in usages[::n])
        completion = sum(usage.completion_tokens for usage in usages)
        self.tokens.update(prompt=prompt, cached=cached, completion=completion)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def _embed(self, body: EmbeddingBody) -> Json:
        vectors = await self.model.aembed(texts := body.texts())
        if isinstance(vectors, list):
            raise prism.ModelError("this model has no pooling, so it gives no vector for a text")
        if body.dimensions not in (None, width := vectors.shape[1]):
            raise prism.RequestError(f"dimensions must be the model's own, {width}")
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
                if body.encoding_format == "base64"
                else vector.tolist(),
            }
            for index, vector in enumerate(vectors)
        ]
        tokens = await asyncio.to_thread(sum, (len(self.model.tokenize(x)) for x in texts))
        self.tokens.update(prompt=tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.name, "usage": usage}


def _each_choice(defaults: Json, body: GenerationBody) -> list[Json]:
    """Their options. Seeds count up from the request's, and its constraint replaces any other."""
    options = body.options()
    if options.keys() & _CONSTRAINTS:
        options = dict.fromkeys(_CONSTRAINTS) | options
    options = defaults | options
    seed = options.get("seed", -1)
    return [options | {"seed": -1 if seed == -1 else seed + i} for i in range(body.n)]
