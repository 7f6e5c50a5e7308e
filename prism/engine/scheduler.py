"""Decides which tokens each step holds. It needs no model, and touches no tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prism.engine.jobs import Embedding, Job

MAX_RUNNING = 16
MAX_EMBEDDINGS = 64
"""Enough short texts to fill a step. Each takes a whole page, which may be megabytes."""
SHARED_STEP_TOKENS = 64
"""While others are decoding, prompts add no more than this to a step, so as not to stall them."""


class Share(NamedTuple):
    """A job's next `tokens` positions, of which the last `outputs` want logits."""

    job: Job[Any]
    tokens: int
    outputs: int
    draft: Sequence[int] = ()
    """Guesses at the tokens that follow those. Each wants logits too."""


class Limits(NamedTuple):
    tokens: int
    outputs: int
    whole: bool = False
    """Whether a sequence must be read in one step. One that does not fit lets shorter ones pass."""
    pauses: bool = False
    """Whether a snapshot can be taken only between steps."""


def may_join(job: Job[Any], running: int) -> bool:
    return running < (MAX_EMBEDDINGS if isinstance(job, Embedding) else MAX_RUNNING)


def plan_step(running: Sequence[Job[Any]], limits: Limits) -> list[Share]:
    """Jobs that are decoding come first, and then prompts in their order of arrival.

    If the first of those is too long for this step, shorter ones share up to half of it.
    """
    max_tokens, max_outputs = limits.tokens, limits.outputs
    decoding = [job for job in running if job.is_decoding]
    reading = [job for job in running if not job.is_decoding]
    if decoding:
        max_tokens = min(max_tokens, len(decoding) + SHARED_STEP_TOKENS)
    passing = []
    if reading and (first := _unread(reading[0])) > max_tokens:
        passing = sorted((job for job in reading if _unread(job) < first), key=_unread)
        reading = [job for job in reading if _unread(job) >= first]
    shares = []
    for group, parts in ((decoding, 1), (passing, 2), (reading, 1)):
        kept_tokens, kept_outputs = (x - x // parts for x in (max_tokens, max_outputs))
        for job in group:
            end = len(job.tokens)
            if limits.pauses:
                end = next((position for position in job.snapshots if position > job.computed), end)
            silent = max(job.first_output - job.computed, 0)
            room = min(max_tokens - kept_tokens, silent + max_outputs - kept_outputs)
            if (tokens := min(end - job.computed, room)) >= (end if limits.whole else 1):
                shares.append(Share(job, tokens, outputs=max(tokens - silent, 0)))
                max_tokens -= tokens
                max_outputs -= shares[-1].outputs
    return shares


def _unread(job: Job[Any]) -> int:
    return len(job.tokens) - job.computed
