"""The token sequences that a model is calibrated on: its own samples, or the user's text."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, zip_longest
from pathlib import Path

import numpy as np

from prism.engine.results import Piece
from prism.errors import PrismError, PrismWarning, RequestError
from prism.model import Model
from prism.progress import Progress
from prism.quantization.prompts import FOLLOW_UPS, OPENINGS, REQUESTS
from prism.text import ChatTemplate, Tokenizer

Sequences = list[list[int]]

_BATCH = 16
_CHAT_EVERY = 4
_MOST_CHARACTERS_PER_TOKEN = 8
_STOPPED_CLOCK = "{% macro strftime_now(pattern) %}2026-01-01{% endmacro %}"
"""Some templates print the date, and the result must be the same on any day."""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None
    if not text:
        raise RequestError(f"{path} has no text to calibrate on.")
    return text


def from_text(text: str, tokenizer: Tokenizer, count: int, length: int) -> Sequences:
    """At most `count` sequences, taken from all through the text."""
    size = _MOST_CHARACTERS_PER_TOKEN * length
    excerpts = (text[start : start + size] for start in _spread(range(0, len(text), size), count))
    tokens = tokenizer.encode("".join(excerpts), add_special=False, parse_special=True)
    if not tokens:
        raise RequestError("The calibration text has nothing that this model can read.")
    return _cut(tokens, tokenizer, count, length)


def scramble(tokenizer: Tokenizer, size: int, count: int, length: int, seed: int) -> Sequences:
    """For an encoder, which cannot sample. Vocabularies list their common tokens early."""
    tokens = size * np.random.default_rng(seed).random(count * length) ** 2
    return _cut(tokens.astype(int).tolist(), tokenizer, count, length)


def sample(model: Model, count: int, length: int, seed: int, progress: Progress) -> Sequences:
    """Documents of many kinds and, if the model has a template, a share of conversations."""
    tokenizer, template = model.tokenizer, _usable_template(model)
    chats = count // _CHAT_EVERY if template else 0
    sampler = _Sampler(model, count * length + chats * (length // 2), seed, progress)
    if not len(tokenizer):
        firsts = np.random.default_rng(seed).integers(model.vocabulary_size, size=(count, 1))
        return sampler.extend(firsts.tolist(), length)
    prompts = [tokenizer.encode(text) for text in islice(cycle(OPENINGS), count - chats)]
    if template:
        requests = list(islice(cycle(REQUESTS), chats))
        asked = [_conversation(template, request) for request in requests]
        answered = sampler.extend(asked, length // 2, to_the_end=False)
        for request, prompt, both, more in zip(requests, asked, answered, cycle(FOLLOW_UPS)):
            reply = tokenizer.decode(x for x in both[len(prompt) :] if x < len(tokenizer))
            prompts.append(_conversation(template, request, reply, more))
    return sampler.extend(prompts, length)


class _Sampler:
    def __init__(self, model: Model, total: int, seed: int, progress: Progress) -> None:
        self._model, self._seeds = model, np.random.default_rng(seed)
        self._progress, self._done, self._total = progress, 0, total
        self._report(0)

    def extend(self, prompts: Sequences, length: int, to_the_end: bool = True) -> Sequences:
        """Each prompt with its continuation: `length` tokens, or fewer if the model may stop."""
        sequences = [prompt[:length] for prompt in prompts]
        end = self._done + len(prompts) * length
        unfinished = [tokens for tokens in sequences if len(tokens) < length]
        for start in range(0, len(unfinished), _BATCH):
            batch = unfinished[start : start + _BATCH]
            streams = [self._stream(tokens, length, to_the_end) for tokens in batch]
            for pieces in zip_longest(*streams):
                for tokens, piece in zip(batch, pieces, strict=True):
                    tokens += piece.tokens if piece else ()
                self._report(min(self._done + sum(map(bool, pieces)), end))
        self._report(end)
        return sequences

    def _stream(self, prompt: list[int], length: int, to_the_end: bool) -> Iterator[Piece]:
        """A little hotter than the model's own distribution, since real text is more varied."""
        return self._model.stream(
            prompt,
            max_tokens=length - len(prompt),
            temperature=1.25,
            top_k=1000,
            top_p=1,
            min_p=0,
            repeat_penalty=1,
            seed=int(self._seeds.integers(1 << 62)),
            ignore_eos=to_the_end,
            draft=0,
        )

    def _report(self, done: int) -> None:
        self._done = done
        self._progress("Sampling calibration text", done, self._total)


def _usable_template(model: Model) -> ChatTemplate | None:
    source = model.metadata.text("tokenizer.chat_template", "")
    if not (source and len(model.tokenizer)):
        return None
    template = ChatTemplate(model.metadata, model.tokenizer, _STOPPED_CLOCK + source)
    try:
        _conversation(template, "Hello", "Hi", "Thanks")
    except PrismError:
        message = "the model's chat template fails, so calibration has no conversations"
        warnings.warn(message, PrismWarning, stacklevel=1)
        return None
    return template


def _conversation(template: ChatTemplate, *texts: str) -> list[int]:
    turns = zip(cycle(["user", "assistant"]), texts)
    return template.turn([{"role": role, "content": text} for role, text in turns]).tokens


def _cut(tokens: list[int], tokenizer: Tokenizer, count: int, length: int) -> Sequences:
    """Each sequence gets the special tokens that the model expects around a text."""
    frame = tokenizer.encode("") if len(tokenizer) else []
    head, tail = frame[: tokenizer.adds_bos], frame[tokenizer.adds_bos :]
    room = max(length - len(frame), 1)
    starts = _spread(range(0, len(tokens), room), count)
    return [(head + tokens[start : start + room] + tail)[:length] for start in starts]


def _spread(items: Sequence[int], most: int) -> list[int]:
    count = min(most, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
