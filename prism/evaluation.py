"""How well a model predicts a text, and how close it stays to another model.

The text is cut and scored as `llama-perplexity` does it, so that figures compare.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from prism.engine.options import number
from prism.errors import RequestError
from prism.formats.fields import Floats
from prism.gguf import Metadata
from prism.progress import Progress, silent
from prism.text import Tokenizer

LEAST_CHUNK = 8
_BLOCK_VALUES = 1 << 18  # Logits are scored about this many at a time, to stay in a core's cache.
_MARGIN = 1024  # Tokens before the place where a text was cut, which the cut might have changed.

Tokens = NDArray[np.int32]


@runtime_checkable
class Scorer(Protocol):
    """What is needed of a `Model`."""

    path: Path
    metadata: Metadata
    tokenizer: Tokenizer
    context: int
    vocabulary_size: int
    threads: int

    def logits(self, prompt: Tokens, start: int = 0) -> Floats: ...


@dataclass(frozen=True)
class Perplexity:
    """The last four figures are None unless there was a reference model."""

    perplexity: float
    standard_error: float
    chunks: int
    tokens: int
    """Those that were scored."""
    reference_perplexity: float | None = None
    mean_kl: float | None = None
    """KL(reference || model) over the next token, in nats."""
    p99_kl: float | None = None
    top_agreement: float | None = None
    """The share of positions at which both models rank the same token first."""


def perplexity(
    model: Scorer,
    text: str,
    *,
    reference: Scorer | None = None,
    chunk: int = 512,
    chunks: int | None = None,
    progress: Progress = silent,
) -> Perplexity:
    """Reads each run of `chunk` tokens afresh, and scores the predictions of its second half."""
    models = [model]
    if reference is not None:
        _check_reference(model, reference)
        models.append(reference)
    chunk = number("chunk", chunk, int, LEAST_CHUNK, min(x.context for x in models))
    if chunks is not None:
        chunks = number("chunks", chunks, int, 1, math.inf)
    runs, first = _cut(model.tokenizer, text, chunk, chunks), chunk // 2

    figures: list[Floats] = []
    with ThreadPoolExecutor(model.threads) as pool:

        def score(run: Tokens) -> Floats:
            parts = [run[first + 1 :], *(x.logits(run[:-1], start=first) for x in models)]
            rows = -(-_BLOCK_VALUES // model.vocabulary_size)
            blocks = (np.split(x, range(rows, len(x), rows)) for x in parts)
            return np.hstack(list(pool.map(_score, *blocks)))

        for run in runs:
            progress("Scoring the text", len(figures), len(runs))
            figures.append(score(run))
    progress("Scoring the text", len(runs), len(runs))
    return _summarise(len(runs), *np.hstack(figures, dtype=float))


def _check_reference(model: Scorer, reference: object) -> None:
    if not isinstance(reference, Scorer):
        raise RequestError(f"the reference must be a loaded model, not {type(reference).__name__}")
    ours, theirs = (x.metadata.texts("tokenizer.ggml.tokens", []) for x in (model, reference))
    if reference.vocabulary_size != model.vocabulary_size:
        difference = f"{reference.vocabulary_size} tokens, not {model.vocabulary_size}"
    elif theirs != ours:
        difference = "as many tokens, but not the same ones"
    else:
        return
    raise RequestError(
        f"the reference {reference.path.name} has another vocabulary than {model.path.name} "
        f"({difference}), so their predictions cannot be compared"
    )


def _cut(tokenizer: Tokenizer, text: str, chunk: int, most: int | None) -> Tokens:
    """A row for each whole chunk. With a limit, the rest of a long text is never tokenized."""
    if not isinstance(text, str):
        raise RequestError(f"expected text, not {type(text).__name__}")
    wanted = most * chunk + _MARGIN if most else math.inf
    length = int(min(4 * wanted, len(text)))
    while len(tokens := tokenizer.encode(text[:length])) < wanted and length < len(text):
        length *= 2
    if len(tokens) < chunk:
        raise RequestError(
            f"the text is too short: it has {len(tokens)} tokens, and a chunk takes {chunk}; "
            "give more text or a smaller chunk"
        )
    runs = np.array(tokens[: len(tokens) // chunk * chunk], np.int32).reshape(-1, chunk)[:most]
    if tokenizer.adds_bos and tokenizer.bos is not None:
        runs[:, 0] = tokenizer.bos
    return runs


def _score(targets: Tokens, ours: Floats, theirs: Floats | None = None) -> Floats:
    """From logits, which it overwrites, the figures of `_summarise`: a column for each position."""
    figures = [_losses(ours, targets)]
    if theirs is not None:
        reference_losses = _losses(theirs, targets)
        agreed = ours.argmax(axis=1) == theirs.argmax(axis=1)
        terms = np.subtract(theirs, ours, out=ours)
        terms *= np.exp(theirs, out=theirs)
        figures += [reference_losses, terms.sum(axis=1), agreed]
    return np.array(figures, np.float32)


def _losses(logits: Floats, targets: Tokens) -> Floats:
    """Leaves log-probabilities in place of the logits. With copies it takes five times as long."""
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return -logits[np.arange(len(targets)), targets]


def _summarise(
    chunks: int, losses: NDArray[np.float64], *others: NDArray[np.float64]
) -> Perplexity:
    value = float(np.exp(losses.mean()))
    error = value * float(losses.std()) / math.sqrt(len(losses) - 1)
    result = Perplexity(value, error, chunks, len(losses))
    if not others:
        return result
    reference_losses, divergences, agreed = others
    return replace(
        result,
        reference_perplexity=float(np.exp(reference_losses.mean())),
        mean_kl=float(divergences.mean()),
        p99_kl=float(np.percentile(divergences, 99)),
        top_agreement=float(agreed.mean()),
    )
