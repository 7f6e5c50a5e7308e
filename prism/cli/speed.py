"""Times prompts and decoding by the wall clock, as a caller of `prism` would see them."""

from collections.abc import Callable
from dataclasses import asdict
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import prism


class Test(NamedTuple):
    test: str
    """Either "prompt" or "decode"."""
    tokens: int
    depth: int

    @property
    def context(self) -> int:
        """Decoding starts from one more token, and its first result only starts the clock."""
        return self.depth + self.tokens + 2


def measure(
    model: "prism.Model", test: Test, repetitions: int, progress: Callable[[str, int, int], None]
) -> list[float]:
    """Tokens per second in each repetition, after a warm-up that also caches the depth."""
    samples = []
    for done in range(repetitions + 1):
        progress(
            f"Timing {test.test}: {test.tokens} tokens at depth {test.depth}", done, repetitions + 1
        )
        samples.append(_speed(model, test))
    return samples[1:]


def profile_ops(model: "prism.Model", test: Test) -> list[dict[str, Any]]:
    """One more run of a test that has been measured, by op, slowest first."""
    with model.profile() as profile:
        _speed(model, test)
    ops = [{"name": name, **asdict(op)} for name, op in profile.ops.items() if op.seconds]
    return sorted(ops, key=lambda op: -op["seconds"])


def _speed(model: "prism.Model", test: Test) -> float:
    vocabulary = range(model.vocabulary_size)
    history = Random(0).choices(vocabulary, k=test.depth)  # The same in all tests, to be reused.
    options = prism.Options(temperature=0, ignore_eos=True, draft=0, cache=test.depth > 0)
    if test.test == "prompt":
        return _prompt_speed(model, history + Random().choices(vocabulary, k=test.tokens), options)
    return _decode_speed(model, [*history, Random().choice(vocabulary)], test.tokens, options)


def _prompt_speed(model: "prism.Model", prompt: list[int], options: "prism.Options") -> float:
    start = perf_counter()
    usage = model.generate(prompt, **options | {"max_tokens": 1}).usage
    return (usage.prompt_tokens - usage.cached_tokens) / (perf_counter() - start)


def _decode_speed(
    model: "prism.Model", prompt: list[int], tokens: int, options: "prism.Options"
) -> float:
    times = [perf_counter() for _ in model.stream(prompt, **options | {"max_tokens": tokens + 1})]
    return (len(times) - 1) / (times[-1] - times[0])
