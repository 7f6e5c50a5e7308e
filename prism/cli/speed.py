"""Times prompts and decoding by the wall clock, as a caller of `prism` would see them."""

from collections.abc import Callable
from random import Random
from time import perf_counter
from typing import NamedTuple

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
    vocabulary = range(model.vocabulary_size)
    history = Random(0).choices(vocabulary, k=test.depth)  # The same in all tests, to be reused.
    options = prism.Options(temperature=0, ignore_eos=True, draft=0, cache=test.depth > 0)
    fresh, samples = Random(), []
    for done in range(repetitions + 1):
        progress(
            f"Timing {test.test}: {test.tokens} tokens at depth {test.depth}", done, repetitions + 1
        )
        if test.test == "prompt":
            prompt = history + fresh.choices(vocabulary, k=test.tokens)
            samples.append(_prompt_speed(model, prompt, options))
        else:
            prompt = [*history, fresh.choice(vocabulary)]
            samples.append(_decode_speed(model, prompt, test.tokens, options))
    return samples[1:]


def _prompt_speed(model: "prism.Model", prompt: list[int], options: "prism.Options") -> float:
    start = perf_counter()
    usage = model.generate(prompt, **options | {"max_tokens": 1}).usage
    return (usage.prompt_tokens - usage.cached_tokens) / (perf_counter() - start)


def _decode_speed(
    model: "prism.Model", prompt: list[int], tokens: int, options: "prism.Options"
) -> float:
    times = [perf_counter() for _ in model.stream(prompt, **options | {"max_tokens": tokens + 1})]
    return (len(times) - 1) / (times[-1] - times[0])
