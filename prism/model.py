"""The Python interface: a loaded model and what it can do."""

import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, Unpack, overload

import numpy as np

from prism.architectures import Decoder
from prism.backends.cpu.profiler import Limits, Profile, measure_limits
from prism.backends.hardware import Hardware
from prism.backends.interface import Needs
from prism.backends.opening import open_program
from prism.engine.batch import Batch
from prism.engine.capacity import Capacity, runtime_bytes
from prism.engine.intake import Intake, Messages, Prompt, is_batch, is_list
from prism.engine.jobs import Job
from prism.engine.loop import Engine
from prism.engine.options import ChatOptions, Options
from prism.engine.pooling import Pooling
from prism.engine.results import Completion, Piece
from prism.engine.scheduler import MAX_RUNNING
from prism.errors import PrismError
from prism.evaluation import Perplexity, perplexity
from prism.formats.fields import Floats
from prism.gguf import GgufFile, release_pages
from prism.progress import Progress, silent
from prism.text import Tokenizer

Stream: TypeAlias = Generator[Piece, None, None]
AsyncStream: TypeAlias = AsyncGenerator[Piece, None]
Call: TypeAlias = tuple[Sequence[Job[Any]], Callable[[list[list[Any]]], Any]]
"""Some jobs, and what makes the caller's result of all that each gives."""

MAX_THREADS = 1024


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    """Requests."""
    memory_used: int
    memory_limit: int
    """Bytes of the host's memory, by prism's own count."""


class Model:
    """Made by `load`. Any thread may call it, and calls that overlap share steps."""

    def __init__(
        self,
        file: GgufFile,
        decoder: Decoder,
        hardware: Hardware,
        chat_template: str | None,
        progress: Progress,
    ) -> None:
        self.path, self.metadata = file.path, file.metadata
        with ThreadPoolExecutor(1) as background:
            tokenizer = background.submit(Tokenizer, file.metadata)
            program = open_program(
                decoder.graph, decoder.context, hardware, release_pages, progress
            )
            self._program = weakref.ref(program)
            self._engine = Engine(Batch[Any](decoder, program))
            weakref.finalize(self, self._engine.close)
        self.context, self.vocabulary_size = decoder.context, decoder.vocabulary
        self.threads, self.isa = hardware.threads, program.isa.name
        self.gpu_layers: int = getattr(program, "gpu_layers", 0)
        self._instruction_set, self._width = program.isa, decoder.embedding_width or 0
        self._rooms = program.rooms
        try:
            self.tokenizer = tokenizer.result()
            capacity = Capacity(program.rooms, Needs.of(decoder.graph))
            self._intake = Intake(decoder, self.metadata, self.tokenizer, chat_template, capacity)
        except BaseException:
            self.close()
            raise
        self.has_chat_template = self._intake.template.present

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Any:
        """Continue a text or some token ids. A list of prompts runs as a batch and gives a list."""
        return self._wait(self._generation(prompt, options))

    @overload
    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(
        self, prompt: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Completion]: ...
    async def agenerate(self, prompt: Any, **options: Unpack[Options]) -> Any:
        """`generate` for asyncio. Cancelling the task stops the work."""
        return await self._await(await _off_loop(self._generation, prompt, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, a piece for each token. Closing or dropping the stream stops it."""
        return self._stream(self._intake.completion(prompt, options, streamed=True))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """`stream` for asyncio."""
        return self._astream(self._intake.completion(prompt, options, streamed=True))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream: ...
    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Any:
        """Answer a conversation, or continue its last message if that is the assistant's."""
        job = self._intake.chat(messages, options, stream)
        return self._stream(job) if stream else self._wait(([job], _join_one))

    @overload
    async def achat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncStream: ...
    async def achat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Any:
        """`chat` for asyncio. With `stream`, awaiting it gives the pieces to iterate over."""
        job = await _off_loop(self._intake.chat, messages, options, stream)
        return self._astream(job) if stream else await self._await(([job], _join_one))

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The tokens that `generate`, `logits` and `embed` would read."""
        return self._intake.tokens(prompt)

    def count_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> int:
        """The length of the prompt that `chat` would make."""
        return len(self._intake.turn(messages, options)[0].tokens)

    def logits(self, prompt: Prompt, start: int = 0) -> Floats:
        """Float32 [tokens - start, vocabulary]: each row scores what would follow its token."""
        job = self._intake.scoring(prompt, start)
        logits: Floats = self._wait(([job], lambda results: results[0][0]))
        return logits

    def perplexity(
        self,
        text: str,
        *,
        reference: "Model | None" = None,
        chunk: int = 512,
        chunks: int | None = None,
        progress: Progress = silent,
    ) -> Perplexity:
        """As llama.cpp measures it. With a `reference`, also how far this model is from that."""
        return perplexity(
            self, text, reference=reference, chunk=chunk, chunks=chunks, progress=progress
        )

    @overload
    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        pooling: Literal["mean", "cls", "last"] | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Floats: ...
    @overload
    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        pooling: Pooling | None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Floats | list[Floats]: ...
    def embed(
        self,
        texts: Any,
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Any:
        """Float32 [texts, width] of unit length, or [width] for one text or list of token ids.

        `pooling` replaces the file's. With "none", each text gives an array [tokens, width].
        A text that is longer than the context is refused, unless `truncate` lets its end go.
        """
        return self._wait(self._embedding(texts, pooling, normalize, truncate))

    async def aembed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> Any:
        """`embed` for asyncio."""
        call = await _off_loop(self._embedding, texts, pooling, normalize, truncate)
        return await self._await(call)

    def status(self) -> Status:
        roster, host = self._engine.batch.roster, self._rooms[0]
        running, waiting = (
            sum(job.live for job in jobs.copy()) for jobs in (roster.running, roster.waiting)
        )
        fixed = runtime_bytes(self.metadata) + host.taken
        used = fixed + host.size(roster.ledger.counts.copy())
        return Status(running, waiting, used, fixed + host.nbytes)

    def profile(self) -> AbstractContextManager[Profile]:
        """Times each op of the steps that run inside the `with` block. Read it after leaving."""
        if (program := self._program()) is None:
            raise PrismError("the model is closed")
        return program.profiling()

    def machine_limits(self) -> Limits:
        """Measures how fast this many threads can read memory, and multiply."""
        return measure_limits(self._instruction_set, self.threads)

    def close(self) -> None:
        """Stop the model's threads and free its memory. Calls in progress raise an error."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generation(self, prompt: Any, options: Options) -> Call:
        if not is_batch(prompt):
            return [self._intake.completion(prompt, options, streamed=False)], _join_one
        jobs = [
            self._intake.completion(x, options, streamed=False, queued=place >= MAX_RUNNING)
            for place, x in enumerate(prompt)
        ]
        return jobs, lambda results: list(map(Completion.join, results))

    def _embedding(self, texts: Any, pooling: str | None, normalize: bool, truncate: bool) -> Call:
        many = is_batch(texts) or (is_list(texts) and len(texts) == 0)
        jobs, kind = self._intake.embeddings(
            texts if many else [texts], pooling, normalize, truncate
        )

        def gather(results: list[list[Floats]]) -> Floats | list[Floats]:
            each = [embedding for (embedding,) in results]
            if not many:
                return each[0]
            return each if kind == "none" else np.array(each, np.float32).reshape(-1, self._width)

        return jobs, gather

    def _wait(self, call: Call) -> Any:
        jobs, gather = call
        with self._engine.running(jobs):
            return gather([list(self._engine.results(job)) for job in jobs])

    async def _await(self, call: Call) -> Any:
        jobs, gather = call
        with self._engine.running(jobs):
            return gather([[x async for x in self._engine.awaited_results(job)] for job in jobs])

    def _stream(self, job: Job[Piece]) -> Stream:
        with self._engine.running([job]):
            yield from self._engine.results(job)

    async def _astream(self, job: Job[Piece]) -> AsyncStream:
        with self._engine.running([job]):
            async for piece in self._engine.awaited_results(job):
                yield piece


def _join_one(results: list[list[Piece]]) -> Completion:
    return Completion.join(results[0])


async def _off_loop(prepare: Callable[..., Any], *arguments: Any) -> Any:
    """Templates, tokenizers and grammars can take long enough to stall an event loop."""
    import asyncio  # Slow to import, and already there if this runs.

    return await asyncio.to_thread(prepare, *arguments)
