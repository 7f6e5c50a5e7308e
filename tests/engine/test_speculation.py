import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.engine.drafts import HISTORY_TOKENS, History, Repeats
from prism.engine.scheduler import Limits, Share
from prism.engine.speculation import Speculation
from tests.engine.echo import greedy

TOKENS = st.sampled_from([0, 1, 0xD800, 200_000])


def guessed(source, most):
    return [token for token, _ in source.propose(most)]


@given(st.lists(TOKENS, min_size=1, max_size=20), st.lists(TOKENS, max_size=4))
def test_the_guess_follows_a_longest_earlier_match(prompt, reply):
    source, tokens = Repeats(prompt), prompt + reply
    for token in reply:
        source.accept(token)

    def matched(end):
        return next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end)

    lengths = {end: matched(end) for end in range(1, len(tokens))}
    longest = max(lengths.values(), default=0)
    expected = [[tokens[end]] for end, length in lengths.items() if length == longest > 0]
    assert guessed(source, 1) in (expected or [[]])


def test_a_loop_goes_on_and_an_earlier_request_ends():
    assert guessed(Repeats([1, 2, 3, 2, 3]), 5) == [2, 3, 2, 3, 2]
    history = History()
    for tokens in ([0] * 2 * HISTORY_TOKENS, [7, 8, 9], [4, 5]):
        history.add(tokens)
    assert len(history.text) == HISTORY_TOKENS
    assert guessed(Repeats([7], history.text), 5) == [8, 9]


def drafted(reply, seconds):
    """The lengths of the drafts for a reply, if a step of n tokens takes `seconds(n)`."""
    job = greedy(range(100), max_tokens=9999, draft=None)
    speculation, lengths, said = Speculation(Limits(512, 64)), [], 0
    while said < len(reply) - 40:
        job.tokens.append(reply[said])
        job.computed = len(job.tokens) - 1
        (share,) = speculation.extend([Share(job, 1, 1)])
        speculation.record([share], seconds(1 + len(share.draft)))
        lengths.append(len(share.draft))
        for guess in [*share.draft, None]:
            if guess != reply[said := said + 1]:
                break
            job.tokens.append(guess)
    return lengths


QUOTE = [100, 101, 102, *range(100)] * 24
NOISE = random.Random(0).choices(range(100), k=500)


@pytest.mark.parametrize(
    ("reply", "seconds", "lengths"),
    [
        (QUOTE, lambda tokens: 1 + tokens / 50, {31}),
        (QUOTE, lambda tokens: 1 if tokens <= 4 else tokens, {3}),
        (NOISE, lambda tokens: 1 + tokens / 10, {0}),
    ],
    ids=["cheap and right", "dear past a tile", "wrong"],
)
def test_drafts_adapt_to_their_cost_and_their_acceptance(reply, seconds, lengths):
    assert set(drafted(reply, seconds)[-5:]) == lengths
