import math

import pytest

from prism.engine.options import settle
from prism.errors import RequestError


@pytest.mark.parametrize(
    ("name", "key", "built_in", "in_file"),
    [
        ("temperature", "temp", 0.8, 0.5),
        ("top_k", "top_k", 40, 20),
        ("top_p", "top_p", 0.95, 0.5),
        ("min_p", "min_p", 0.05, 0.25),
        ("repeat_penalty", "penalty_repeat", 1, 1.5),
        ("repeat_last_n", "penalty_last_n", 64, 8),
    ],
)
def test_the_caller_beats_the_file_which_beats_the_built_in_value(name, key, built_in, in_file):
    file = {f"general.sampling.{key}": in_file}
    cases = [({}, {}), ({"seed": 1}, file), ({name: None}, file), ({name: built_in}, file)]
    found = [getattr(settle(options, metadata, 9), name) for options, metadata in cases]
    assert found == [built_in, in_file, in_file, built_in]


@pytest.mark.parametrize("name", ["max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"])
def test_zero_is_never_replaced(name):
    assert getattr(settle({name: 0}, {f"general.sampling.{name}": 1}, 9), name) == 0


@pytest.mark.parametrize("options", [{}, {"seed": -1}])
def test_without_a_seed_each_request_gets_its_own(options):
    assert settle(options, {}, 9).seed != settle(options, {}, 9).seed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temprature", 1),
        ("temperature", math.nan),
        ("temperature", "1"),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("max_tokens", -2),
        ("top_p", 1.1),
        ("repeat_penalty", 0),
        ("repeat_last_n", -1),
        ("stop", [1]),
        ("logit_bias", [1]),
        ("logit_bias", {9: 1}),
        ("logit_bias", {1: math.inf}),
        ("cache", "no"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        settle({name: value}, {}, 9)


def test_a_bad_value_in_the_file_is_named_and_can_be_overridden():
    file = {"general.sampling.temp": "hot"}
    with pytest.raises(RequestError, match=r"general\.sampling\.temp"):
        settle({}, file, 9)
    assert settle({"temperature": 1}, file, 9).temperature == 1


@pytest.mark.parametrize("bias", [-1e300, -(10**400)], ids=["float", "int"])
def test_a_bias_too_low_for_a_logit_rules_its_token_out(bias):
    assert settle({"logit_bias": {1: bias}}, {}, 9).logit_bias == {1: float("-inf")}
