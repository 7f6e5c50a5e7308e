import math
import random

import numpy as np
import pytest

from prism.engine.options import Settings
from prism.engine.sampling import Sampler, penalise, survivors
from prism.errors import ModelError, RequestError

UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0}


def draw(logits, count, history=(), **settings):
    sampler = Sampler(Settings(**{"seed": 0, **settings}))
    return [sampler.sample(np.float32(logits), history) for _ in range(count)]


def naive_survivors(logits, top_k, top_p, min_p):
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[: top_k or None]
    weights = [math.exp(logits[token] - logits[ranked[0]]) for token in ranked]
    kept, mass, total = [], 0, sum(weights)
    for token, weight in zip(ranked, weights, strict=True):
        if kept and ((top_p < 1 and mass >= top_p * total) or weight < min_p):
            break
        kept.append(token)
        mass += weight
    return sorted(kept)


def test_survivors_are_those_of_a_full_sort():
    rng = np.random.default_rng(0)
    for _ in range(300):
        logits = rng.normal(0, rng.choice([0.1, 1, 5]), rng.choice([3, 50, 1024, 5000]))
        logits = np.float32(logits.round(rng.choice([1, 6])))  # One decimal makes many ties.
        filters = {
            "top_k": rng.choice([0, 1, 40, 1023, 1024, 9000]),
            "top_p": rng.choice([0, 0.31, 0.951, 1]),
            "min_p": rng.choice([0, 0.05, 1]),
        }
        expected = naive_survivors(logits.tolist(), **filters)
        assert sorted(survivors(logits, Settings(**filters))) == expected, filters


@pytest.mark.parametrize("temperature", [0.5, 1, 20])
def test_temperature_weighs_the_survivors_but_does_not_choose_them(temperature):
    chances = np.array([0.2, 0.04, 0.5, 0.01, 0.25])
    tokens = draw(np.log(chances), 3000, temperature=temperature, top_p=0.9, min_p=0)
    expected = np.where(chances > 0.1, chances ** (1 / temperature), 0)
    assert set(tokens) == {0, 2, 4}
    assert np.bincount(tokens) / 3000 == pytest.approx(expected / expected.sum(), abs=0.03)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, -1, 1e-8, 5e-324])
def test_a_vanishing_temperature_is_greedy(temperature):
    assert draw([1, 30, 29.9, -30], 20, temperature=temperature, **UNFILTERED) == [1] * 20


def test_each_token_takes_the_next_number_of_its_seed():
    numbers = random.Random(0)
    assert draw([0] * 8, 20, **UNFILTERED) == [int(8 * numbers.random()) for _ in range(20)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repeat_penalty": 2}, [2, -8, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 1}, [4, -8, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [4, -4, 1]),
        ({"presence_penalty": 1}, [3, -5, 1]),
        ({"frequency_penalty": 1}, [1, -5, 1]),
        ({"repeat_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1}, [-2, -10, 1]),
    ],
)
def test_penalties(settings, expected):
    logits = np.float32([4, -4, 1])
    penalise(logits, [0, 0, 0, 1], Settings(**settings))
    assert logits.tolist() == expected


def test_bias_comes_before_penalties_and_both_before_top_k():
    # (4 + 4) / 2 loses to 5, where 4 / 2 + 4 would win.
    assert draw([4, 5], 5, [0], logit_bias={0: 4}, repeat_penalty=2, top_k=1) == [1] * 5
    assert draw([4, 5], 5, logit_bias={0: 4}, top_k=1) == [0] * 5


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"temperature": 0}, 1),
        ({"top_k": 3, "logit_bias": {5: -9, 6: -math.inf}}, 5),
        ({"top_k": 3, "repeat_penalty": 9, "repeat_last_n": 8}, 11),
        ({"top_k": 0}, 0),
        ({"logit_bias": {5: 1}}, 0),
        ({"presence_penalty": -1}, 0),
    ],
)
def test_the_candidates_are_enough_to_sample_from(settings, count):
    assert Sampler(Settings(**settings)).candidates == count
    logits, history = -np.abs(np.arange(60) - 5.3) / 9 + 2, list(range(10))
    best = np.where(logits >= np.sort(logits)[-count], logits, -math.inf)
    assert draw(best, 50, history, **settings) == draw(logits, 50, history, **settings)


def test_a_token_that_is_ruled_out_is_never_drawn():
    tokens = draw([9, 0, 0], 200, logit_bias={0: -math.inf}, temperature=1e6, **UNFILTERED)
    assert set(tokens) == {1, 2}
    with pytest.raises(RequestError, match="every token"):
        draw([0], 1, logit_bias={0: -math.inf})


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 0}, {"top_k": 1}])
@pytest.mark.parametrize("logit", [math.nan, math.inf])
@pytest.mark.parametrize("place", [7, 3000])
def test_a_logit_that_is_not_finite_is_an_error(logit, place, settings):
    logits = np.arange(3001.0)
    logits[place] = logit
    with pytest.raises(ModelError, match="not finite"):
        draw(logits, 1, **settings)
