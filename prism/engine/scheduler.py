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
    """Jobs that are decoding come first, and then prompts in their order of arrival."""
    max_tokens, max_outputs = limits.tokens, limits.outputs
    decoding = [job for job in running if job.is_decoding]
    if decoding:
        max_tokens = min(max_tokens, len(decoding) + SHARED_STEP_TOKENS)
    shares = []
    for job in decoding + [job for job in running if not job.is_decoding]:
        end = len(job.tokens)
        if limits.pauses:
            end = next((position for position in job.snapshots if position > job.computed), end)
        silent = max(job.first_output - job.computed, 0)
        tokens = min(end - job.computed, max_tokens, silent + max_outputs)
        if tokens >= (len(job.tokens) if limits.whole else 1):
            shares.append(Share(job, tokens, outputs=max(tokens - silent, 0)))
            max_tokens -= tokens
            max_outputs -= shares[-1].outputs
    return shares
