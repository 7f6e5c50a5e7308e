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


def may_join(job: Job[Any], running: int) -> bool:
    return running < (MAX_EMBEDDINGS if isinstance(job, Embedding) else MAX_RUNNING)


def plan_step(
    running: Sequence[Job[Any]], max_tokens: int, max_outputs: int, whole: bool = False
) -> list[Share]:
    """Jobs that are decoding come first, and then prompts in their order of arrival.

    If sequences must stay `whole`, one that does not fit lets shorter ones pass for this step.
    """
    decoding = [job for job in running if job.first_output <= job.computed == len(job.tokens) - 1]
    if decoding:
        max_tokens = min(max_tokens, len(decoding) + SHARED_STEP_TOKENS)
    shares = []
    for job in decoding + [job for job in running if job not in decoding]:
        silent = max(job.first_output - job.computed, 0)
        tokens = min(len(job.tokens) - job.computed, max_tokens, silent + max_outputs)
        if tokens >= (len(job.tokens) if whole else 1):
            shares.append(Share(job, tokens, outputs=max(tokens - silent, 0)))
            max_tokens -= tokens
            max_outputs -= shares[-1].outputs
    return shares
