"""Tokens per second on a GPU, for a model of Llama-2-7B's shape in Q4_0 with random weights."""

from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
import typer

import prism
from scripts.benchmarks.shapes import SHAPES, model_file

SHAPES["Llama-2-7B"] = partial(
    SHAPES["Llama-8B"], feed_forward=11008, kv_heads=32, vocabulary=32000
)


def measure(
    model: str = "Llama-2-7B:Q4_0", gpu_layers: str = "all", rounds: int = 5, tokens: int = 128
):
    """Prompt and decode speed on a GPU, by the wall clock around public calls."""
    path, start = model_file(model), perf_counter()
    layers = int(gpu_layers) if gpu_layers.isdigit() else gpu_layers
    with prism.load(path, gpu_layers=layers) as loaded:
        print(f"Loaded in {perf_counter() - start:.1f} s\n\n| Test | Tokens/s |\n|---|--:|")
        rng = np.random.default_rng(0)

        def seconds(sequences, length, new_tokens):
            prompts = rng.integers(0, loaded.vocabulary_size, (sequences, length)).tolist()
            options = {"temperature": 0, "ignore_eos": True, "draft": 0, "cache": False}
            times = []
            for _ in range(rounds + 1):  # The first captures the graphs and takes the pages.
                start = perf_counter()
                loaded.generate(prompts, max_tokens=new_tokens, **options)
                times.append(perf_counter() - start)
            return median(times[1:])

        for length in (512, 4096):
            print(f"| prompt {length} | {length / seconds(1, length, 1):.0f} |")
        for sequences, depth in ((1, 1), (1, 4096), (4, 1), (16, 1)):
            decoding = seconds(sequences, depth, tokens + 1) - seconds(sequences, depth, 1)
            name = f"decode {tokens} at depth {depth}, {sequences} at once"
            print(f"| {name} | {sequences * tokens / decoding:.0f} |")


if __name__ == "__main__":
    typer.run(measure)
