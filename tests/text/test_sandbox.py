import re
import tracemalloc

import pytest

from prism.errors import ModelError, RequestError
from prism.text import budget
from prism.text.sandbox import render


def repeated(start, step, times=64):
    """A template that applies `step` to `ns.x` again and again."""
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        (
            "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}"
            "{% endif %}{{ i }}{% endfor %}",
            "02",
        ),
        ("{% for a, b in [(1, 2), (3, 4)] %}{{ a ~ b ~ loop.last }}{% endfor %}", "12False34True"),
        ("{% for c in 'abc' %}{{ loop.revindex }}{{ loop.nextitem }}{% endfor %}", "3b2c1"),
        ("{% for tool in none %}a{% else %}b{% endfor %}", "b"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ data | tojson }}", '{"b": "é<\'", "a": 1}'),
        ("{{ data | tojson(indent=1) }}", '{\n "b": "é<\'",\n "a": 1\n}'),
        ("{{ '{}: {:>3}'.format(20240101, 'a') ~ '%03d' % 2**3 }}", "20240101:   a008"),
        ("{{ data | map('upper') | join('-' * 2) }}", "B--A"),
    ],
)
def test_templates_render_as_on_hugging_face(source, expected):
    assert render(source, {"data": {"b": "é<'", "a": 1}}) == expected


def test_a_namespace_can_hold_a_queue():
    source = (
        "{% set ns = namespace(ids=[]) %}{% for i in 'ab' %}{% set _ = ns.ids.append(i) %}"
        "{% endfor %}{% for _ in 'ab' %}{% set i = ns.ids.pop(0) %}{{ i }}{% endfor %}{{ ns.ids }}"
    )
    assert render(source, {}) == "ab[]"


def test_the_date_is_available():
    assert re.fullmatch(r"\d{4}-\d\d", render("{{ strftime_now('%Y-%m') }}", {}))


def test_a_template_may_refuse_or_fail_on_its_input():
    with pytest.raises(RequestError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}", {})
    with pytest.raises(RequestError, match="'missing' is undefined"):
        render("{{ missing.field }}", {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ '' | attr('__class__') }}",
        "{{ '{0.__class__}'.format('') }}",
        "{{ [].append(1) }}",
        "{% include 'pyproject.toml' %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ '%*d' % (10**9, 1) }}",
        "{{ '{:{}}'.format(1, 10**9) }}",
    ],
)
def test_reaching_out_of_the_sandbox_is_refused(source):
    with pytest.raises(ModelError, match="not safe"):
        render(source, {})


@pytest.mark.parametrize("source", ["{% if %}", "{{ 1 | mystery }}", "{{ " + "(" * 5000])
def test_a_broken_template_is_refused(source):
    with pytest.raises(ModelError, match="does not compile"):
        render(source, {})


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% for c in r if false %}"
        "{% endfor %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{% set _ = m(n - 1) or m(n - 1) %}{% endif %}{% endmacro %}"
        "{{ m(60) }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.02)
    with pytest.raises(ModelError, match="too long"):
        render(source, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 9 ** (9**9) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ 'a' | center(999999999) }}",
        "{{ ['a'] | map('center', 10**9) | list }}",
        "{{ '%0999999999d' % 1 }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ [[1]] | tojson(indent=10**9) }}",
        "{% set a = 'a' * 30000 %}{{ a.replace('a', a) }}",
        "{% set a = 'a' * 30000 %}{{ a | map('upper') | join(a) }}",
        "{% set a %}{% for _ in range(99999) %}" + "a" * 999 + "{% endfor %}{% endset %}",
        "{% macro m(a) %}{{ m(a ~ 'a') }}{% endmacro %}{{ m('a' * 10**6) }}",
        "{% macro m() %}{{ m(varargs, varargs) }}{% endmacro %}{{ m() }}",
        repeated("'a'", "ns.x + ns.x"),
        repeated("'a'", "ns.x ~ ns.x"),
        repeated("[]", "[ns.x, ns.x]"),
        repeated("3", "ns.x * ns.x"),
    ],
    ids=lambda source: source[:70],
)
def test_memory_and_output_are_bounded(source):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="too much memory"):
            render(source, {})
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_values_that_were_dropped_do_not_count():
    assert render(repeated("''", "ns.x + 'a' * 500", times=1000), {}) == "a" * 500_000


def test_the_limits_grow_with_the_input():
    source = "{% for t in texts %}{% set u = t %}{{ '{}{}'.format(u, u.replace('a', 'b')) }}"
    assert len(render(source + "{% endfor %}", {"texts": ["a" * 2_000_000]})) == 4_000_000
