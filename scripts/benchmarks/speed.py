"""Tokens per second. The two programs take turns, and the result is the ratio of their medians."""

import json
import re
import subprocess
import sys
from statistics import median
from typing import NamedTuple

from prism.formats import FORMATS
from scripts.benchmarks.shapes import model_file

_NOT_IN_LLAMA_CPP = {"PQ2_0", "PTQ1_0", "Q2_0_LEGACY"}
_COMMON = ("Q4_0", "Q4_K_M", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_XS")
SUITES = {
    "main": [
        "SmolLM2-360M:Q8_0",
        "Qwen3-0.6B:Q8_0,p512,n64,p4096,n32@4096",
        *(f"Llama-1B:{mix}" for mix in _COMMON),
        "Qwen3-1.7B:Q1_0",
        "Qwen3-1.7B:Q2_0",
    ],
    "families": [
        "Gemma-3-270M:Q4_K_M",
        "Qwen3.5-0.8B:Q4_K_M",
        "Granite-1B-A400M:Q4_K_M",
        "Bonsai-27B:Q1_0,n8",
    ],
    "types": [f"Qwen3-0.6B:{name},p128,n32" for name in FORMATS if name not in _NOT_IN_LLAMA_CPP],
}


class Result(NamedTuple):
    model: str
    test: str
    prism: float
    peer: float


def compare(llama_bench, cases, threads, rounds):
    print("| Model | Test | prism | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    results = []
    for case in (case for name in cases for case in SUITES.get(name, [name])):
        model, *tests = case.split(",")
        for test in tests or ["p512", "n64"]:
            kind, tokens, depth = re.fullmatch(r"([pn])(\d+)(?:@(\d+))?", test).groups("0")
            lengths = {"p": "0", "n": "0", kind: tokens}
            arguments = ["-m", model_file(model), "-t", str(threads), "-r", "1", "-d", depth]
            arguments += ["-p", lengths["p"], "-n", lengths["n"]]
            name = f"{'prompt' if kind == 'p' else 'decode'} {tokens}"
            name += f" at depth {depth}" if depth != "0" else ""
            result = Result(model.replace(":", " "), name, *_race(llama_bench, arguments, rounds))
            print("| {} | {} | {:.1f} | {:.1f} |".format(*result), end="")
            print(f" {result.prism / result.peer:.2f} |", flush=True)
            results.append(result)
    return results


def _race(llama_bench, arguments, rounds):
    def peer(flash_attention):
        return _json([llama_bench, *arguments, "-fa", flash_attention, "-o", "json"])[0]["avg_ts"]

    def prism():
        command = [sys.executable, "-m", "prism", "bench", *arguments, "--json"]
        return _json(command)["results"][0]["median"]

    # The first round finds whether llama.cpp is faster with flash attention or without.
    best, setting = max((peer(setting), setting) for setting in "01")
    ours, theirs = [prism()], [best]
    for _ in range(rounds - 1):
        theirs.append(peer(setting))
        ours.append(prism())
    return median(ours), median(theirs)


def _json(command):
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{command[0]} failed:\n{finished.stderr}")
    return json.loads(finished.stdout)


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "prism", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for axes, kind in zip(panels, ("prompt", "decode"), strict=True):
        rows = [result for result in results if result.test.startswith(kind)][::-1]
        labels = [f"{row.model},{row.test.removeprefix(kind)}" for row in rows]
        bars = axes.barh(labels, [row.prism / row.peer for row in rows], color="#5b5bd6")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"{kind.capitalize()} speed, as a multiple of llama.cpp's")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
