"""The Python interface: a loaded model and what it can do."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Self, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from prism.architectures import MAX_CONTEXT, Decoder, build_decoder
from prism.backends.cpu.machine import default_threads
from prism.backends.cpu.profiler import Limits, Profile, measure_limits
from prism.backends.cpu.program import CpuProgram
from prism.conversion import resolve
from prism.engine.batch import Batch
from prism.engine.jobs import Embedding, Generation, Scoring
from prism.engine.loop import Engine
from prism.engine.options import Options, flag, number, settle
from prism.engine.pooling import Pooling, choose_pooling
from prism.engine.results import Completion, Piece, join
from prism.errors import ModelError, PrismError, RequestError
from prism.formats.fields import Floats
from prism.gguf import GgufFile, read_gguf, release_pages
from prism.progress import Progress, silent
from prism.text import ChatTemplate, Tokenizer

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Stream: TypeAlias = Generator[Piece, None, None]

MAX_THREADS = 1024
MAX_LORA_SCALE = 1e6


def load(
    model: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    chat_template: str | None = None,
    repack: bool | None = None,
    lora: str | os.PathLike[str] | None = None,
    lora_scale: float = 1.0,
    progress: Progress = silent,
) -> "Model":
    """Open a GGUF file, a checkpoint folder, "owner/repo" or "owner/repo:QUANT".

    `threads` defaults to the cores that this process may use, and `context` to the length that the
    model was trained on; memory follows the length in use. `chat_template` is Jinja source that
    replaces the file's. `repack=False` runs from the mapped file, slowly, which is the default only
    for a model larger than memory. `lora` is an adapter's GGUF file, and `lora_scale` its strength.
    `progress(stage, done, total)` hears of each slow stage.
    """
    if threads is not None:
        threads = number("threads", threads, int, 1, MAX_THREADS)
    if context is not None:
        context = number("context", context, int, 2, MAX_CONTEXT)
    lora_scale = number("lora_scale", lora_scale, float, -MAX_LORA_SCALE, MAX_LORA_SCALE)
    if lora is None and lora_scale != 1:
        raise RequestError("there is a LoRA scale, but no adapter to apply it to")
    with (
        nullcontext() if lora is None else read_gguf(lora) as adapter,
        read_gguf(resolve(model, progress)) as file,
    ):
        decoder = build_decoder(file, context, adapter, lora_scale)
    return Model(file, decoder, threads or default_threads(), chat_template, repack, progress)


class Model:
    """Made by `load`. Any thread may call it, and calls that overlap share steps."""

    def __init__(
        self,
        file: GgufFile,
        decoder: Decoder,
        threads: int,
        chat_template: str | None,
        repack: bool | None,
        progress: Progress,
    ) -> None:
        self.path, self.metadata, self._decoder = file.path, file.metadata, decoder
        with ThreadPoolExecutor(1) as background:
            tokenizer = background.submit(Tokenizer, file.metadata)
            program = CpuProgram(
                decoder.graph, decoder.context, threads, release_pages, progress, repack
            )
            self._program = weakref.ref(program)
            self._engine = Engine(Batch(decoder, program))
            weakref.finalize(self, self._engine.close)
        self.context, self.vocabulary_size = decoder.context, decoder.vocabulary
        self.threads, self.isa = threads, program.isa.name
        self._instruction_set = program.isa
        try:
            self.tokenizer = tokenizer.result()
            if len(self.tokenizer) > self.vocabulary_size:
                raise ModelError(
                    f"the vocabulary has {len(self.tokenizer)} tokens, "
                    f"but the weights only {self.vocabulary_size}"
                )
            self._template = ChatTemplate(self.metadata, self.tokenizer, chat_template)
        except BaseException:
            self.close()
            raise
        self.has_chat_template = self._template.present

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Completion | list[Completion]:
        """Continue a text or some token ids. A list of prompts runs as a batch and gives a list."""
        is_batch = _is_batch(prompt)
        prompts = prompt if is_batch else [prompt]
        completions = self._complete([self._job(self._tokens(x), options) for x in prompts])
        return completions if is_batch else completions[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, a piece for each token. Closing or dropping the stream stops it."""
        return self._stream(self._job(self._tokens(prompt), options, streamed=True))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[Options]
    ) -> Stream: ...
    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[Options]
    ) -> Completion | Stream:
        """Answer a conversation, or continue its last message if that is the assistant's."""
        self._require_logits()
        tokens = self._template.encode(messages)
        job = self._job(tokens, options, stream, continuation=messages[-1]["role"] == "assistant")
        return self._stream(job) if stream else self._complete([job])[0]

    def count_tokens(self, messages: Messages) -> int:
        """The length of the prompt that `chat` would make of these messages."""
        return len(self._template.encode(messages))

    def logits(self, prompt: Prompt) -> Floats:
        """Float32 [tokens, vocabulary]: row i scores the token that would follow token i."""
        tokens = self._tokens(prompt)
        self._require_logits()
        self._check_length(tokens, most=self.context)
        with self._engine.running([Scoring(tokens, self.vocabulary_size)]) as (results,):
            (logits,) = results
        return logits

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
    ) -> Floats | list[Floats]:
        """Float32 [texts, width] of unit length, or [width] for one text or list of token ids.

        `pooling` replaces the file's. With "none", each text gives an array [tokens, width].
        A text that is longer than the context is refused, unless `truncate` lets its end go.
        """
        if (width := self._decoder.embedding_width) is None:
            raise ModelError("this model generates text: with no pooling type, it cannot embed")
        kind = choose_pooling(pooling, self._decoder.pooling_type)
        normalize, truncate = flag("normalize", normalize), flag("truncate", truncate)
        is_batch = _is_batch(texts) or (_is_list(texts) and len(texts) == 0)
        jobs = [
            Embedding(self._fit(self._tokens(text), place, truncate), kind, normalize)
            for place, text in enumerate(texts if is_batch else [texts], start=1)
        ]
        with self._engine.running(jobs) as results:
            embeddings = [embedding for (embedding,) in results]
        if not is_batch:
            return embeddings[0]
        return embeddings if kind == "none" else np.array(embeddings, np.float32).reshape(-1, width)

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

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, parse_special=True)
            # A prompt that was formatted by hand may spell out the BOS that was just added.
            doubled = self.tokenizer.adds_bos and tokens[:2] == [self.tokenizer.bos] * 2
            return tokens[doubled:]
        if not _is_list(prompt):
            raise RequestError(
                f"a prompt is text or a list of token ids, not {type(prompt).__name__}"
            )
        last = self.vocabulary_size - 1
        return [
            token
            if type(token) is int and 0 <= token <= last
            else number("a token id", token, int, 0, last)
            for token in prompt
        ]

    def _fit(self, tokens: list[int], place: int, truncate: bool) -> list[int]:
        if not tokens:
            raise RequestError(f"text {place} is empty")
        if len(tokens) <= self.context:
            return tokens
        if not truncate:
            raise RequestError(
                f"text {place} has {len(tokens)} tokens, but the context holds {self.context}; "
                "split it, or ask to truncate"
            )
        if tokens[-1] in self.tokenizer.end_tokens:
            return [*tokens[: self.context - 1], tokens[-1]]
        return tokens[: self.context]

    def _require_logits(self) -> None:
        if self._decoder.is_encoder:
            raise ModelError("this model is an encoder: it can embed text, but not generate")

    def _check_length(self, tokens: list[int], most: int) -> None:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) > most:
            raise RequestError(
                f"the prompt has {len(tokens)} tokens, which leaves no room in a context of "
                f"{self.context}; shorten it or raise the context"
            )

    def _job(
        self, tokens: list[int], options: Options, streamed: bool = False, continuation: bool = True
    ) -> Generation:
        self._require_logits()
        settings = settle(options, self.metadata, self.vocabulary_size)
        self._check_length(tokens, most=self.context - 1)
        return Generation(tokens, settings, self.tokenizer, self.context, continuation, streamed)

    def _complete(self, jobs: list[Generation]) -> list[Completion]:
        with self._engine.running(jobs) as results:
            return [join(pieces) for pieces in results]

    def _stream(self, job: Generation) -> Stream:
        with self._engine.running([job]) as (pieces,):
            yield from pieces


def _is_batch(value: Any) -> bool:
    return _is_list(value) and any(isinstance(x, str) or _is_list(x) for x in value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )
