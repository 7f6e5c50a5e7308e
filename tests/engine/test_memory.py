"""The engine on graphs with a window, a recurrence and learnt positions, run by the reference."""

import random
import weakref
from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from prism.architectures import Decoder
from prism.backends.interface import PAGE, Interrupted, Room, Span, Store
from prism.backends.reference import ReferencePage, ReferenceProgram
from prism.engine.batch import Batch
from prism.engine.jobs import Embedding
from prism.graph import Graph, ops
from prism.graph.tensor import Rows
from tests.engine.echo import STEP_TOKENS, VOCABULARY, fail_once, finish, greedy, outcome

WINDOW, WIDTH, CONTEXT = 70, 8, 512
PROMPT = random.Random(0).choices(range(100), k=250)


def hybrid(window, recurrent):
    rng = np.random.default_rng(0)

    def weight(*shape):
        return ops.constant(rng.standard_normal(shape))

    tokens, positions = ops.indices("tokens", STEP_TOKENS), ops.indices("positions", STEP_TOKENS)
    rows = ops.indices("rows", 8, Rows.OUTPUTS)
    x = ops.lookup(tokens, weight(VOCABULARY, WIDTH))
    x = ops.add(x, ops.lookup(positions, weight(CONTEXT, WIDTH)))
    for layer, reach in enumerate((window, 0)):
        head = ops.split_heads(x, 1)
        query = ops.split_heads(ops.matmul(x, weight(WIDTH, WIDTH)), 1)
        x = ops.attention(query, head, head, ops.Attention(layer, 0.3, reach))
    if recurrent:
        x = ops.convolve(x, weight(8, WIDTH))
    logits = ops.matmul(ops.select(rows, x), weight(VOCABULARY, WIDTH))
    return Decoder(Graph([logits, x]), tokens, rows, positions, VOCABULARY, CONTEXT, WIDTH)


class Watched(ReferenceProgram):
    def __init__(self, graph):
        super().__init__(graph)
        self.read, self.during_step = 0, lambda: None
        self.alive = defaultdict(weakref.WeakSet)

    def new_page(self, store=Store.FULL):
        self.alive[store].add(page := ReferencePage())
        return page

    def run(self, spans, inputs, best):
        outputs = super().run(spans, inputs)
        self.read += sum(span.count for span in spans)
        self.during_step()
        return outputs


def start(window=0, recurrent=False):
    decoder = hybrid(window, recurrent)
    program = Watched(decoder.graph)
    return Batch(decoder, program), program


def follows(prompt, tokens, window=0, recurrent=False):
    """Whether each token is the likeliest in one pass over the whole sequence, with no engine."""
    decoder, sequence = hybrid(window, recurrent), np.array([*prompt, *tokens[:-1]])
    pages = [[ReferencePage() for _ in range(CONTEXT // PAGE)] for _ in range(2)]
    positions = np.arange(len(sequence))
    inputs = {
        decoder.tokens: sequence,
        decoder.positions: positions,
        decoder.output_rows: positions[-len(tokens) :],
    }
    span = Span(0, len(sequence), *pages, ReferencePage())
    return ReferenceProgram(decoder.graph).run([span], inputs)[0].argmax(axis=1).tolist() == tokens


def test_a_windowed_layer_holds_only_the_pages_that_the_next_token_sees():
    (batch, program), job = start(WINDOW), greedy(PROMPT[:100], max_tokens=170, cache=False)
    batch.roster.waiting.append(job)
    while job.live:
        batch.step()
        seen = {position // PAGE for position in range(job.computed - WINDOW + 1, job.computed)}
        assert len(program.alive[Store.WINDOW]) == len(seen)
    assert len(program.alive[Store.FULL]) == 5
    assert follows(PROMPT[:100], outcome(job).tokens, WINDOW)


# After 250 tokens, the oldest window page starts at 128, which is as far back as token 197 sees.
# The reply's header starts at 100, and has a snapshot.
@pytest.mark.parametrize(
    ("window", "recurrent", "common", "cached"),
    [
        *((window, recurrent, 250, 250) for window, recurrent in product((0, WINDOW), (0, 1))),
        (WINDOW, False, 249, 249),
        (WINDOW, False, 197, 197),
        (WINDOW, False, 196, 100),
        (WINDOW, False, 10, 10),
        (1, False, 192, 192),
        (1, False, 10, 0),
        (0, True, 249, 100),
        (0, True, 99, 0),
        (WINDOW, True, 249, 100),
    ],
)
def test_a_prompt_resumes_only_where_every_layer_can(window, recurrent, common, cached):
    batch, program = start(window, recurrent)
    finish(batch, greedy(PROMPT, max_tokens=1, reply_start=100))
    prompt, program.read = [*PROMPT[:common], 100, 1], 0
    (result,) = finish(batch, greedy(prompt))
    assert (result.usage.cached_tokens, program.read) == (cached, common + 2 - cached + 3)
    assert follows(prompt, result.tokens, window, recurrent)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("window", "recurrent"), [(1, False), (WINDOW, True)])
def test_where_two_prompts_part_gets_a_snapshot(window, recurrent, together):
    batch, _ = start(window, recurrent)
    prompts = [[*PROMPT[:90], first, *PROMPT[:99]] for first in (100, 0, 1)]
    groups = [prompts] if together else [[prompt] for prompt in prompts]
    results = [x for group in groups for x in finish(batch, *map(greedy, group))]
    assert [x.usage.cached_tokens for x in results] == [0, 90 * together, 90]
    assert follows(prompts[2], results[2].tokens, window, recurrent)


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("recurrent", [False, True])
def test_an_interrupted_job_goes_on_as_if_nothing_had_happened(steps, recurrent):
    (batch, program), job = start(WINDOW, recurrent), greedy(PROMPT, max_tokens=12)
    batch.roster.waiting.append(job)
    for _ in range(steps):
        batch.step()
    fail_once(program, Interrupted())
    finish(batch)
    tokens = outcome(job).tokens
    assert len(tokens) == 12
    assert follows(PROMPT, tokens, WINDOW, recurrent)


@pytest.mark.parametrize(("recurrent", "cached"), [(False, STEP_TOKENS), (True, 0)])
def test_a_failed_step_leaves_no_recurrent_state_to_reuse(recurrent, cached):
    batch, program = start(WINDOW, recurrent)
    batch.roster.waiting.append(greedy(PROMPT))
    batch.step()
    fail_once(program, MemoryError())
    finish(batch)
    (result,) = finish(batch, greedy(PROMPT))
    assert result.usage.cached_tokens == cached
    assert follows(PROMPT, result.tokens, WINDOW, recurrent)


def test_an_embedding_shares_steps_with_generation_and_survives_a_restart():
    batch, program = start(WINDOW, recurrent=True)
    alone, shared = (Embedding(PROMPT, "none", normalize=False) for _ in range(2))
    generation = greedy(PROMPT[:9], max_tokens=12)
    batch.roster.waiting.append(alone)
    finish(batch)
    batch.roster.waiting.extend([generation, shared])
    batch.step()
    fail_once(program, Interrupted())
    finish(batch)
    np.testing.assert_allclose(shared.outbox.get(), alone.outbox.get(), atol=1e-3)
    assert follows(PROMPT[:9], outcome(generation).tokens, WINDOW, recurrent=True)


def test_recurrent_states_count_however_short_their_sequences():
    batch, program = start(recurrent=True)
    program.rooms = [Room("memory", 16, {Store.FULL: 0, Store.WINDOW: 0, Store.RECURRENT: 1})]
    finish(batch, *(greedy([token]) for token in range(30)))
    assert len(program.alive[Store.RECURRENT]) == 4
