"""`prism perplexity` beside `llama-perplexity`: its figure, its speed, and the 8-bit cache's KL."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PRISM = sys.executable, "-m", "prism", "perplexity", "--json"


def compare(
    llama_perplexity: Path,
    text: Path,
    models: list[Path],
    chunks: int = 16,
    threads: int = 2,
    rounds: int = 3,
):
    """Perplexity, and the seconds that each whole command takes. The two programs take turns."""
    print("| Model | prism | llama.cpp | Difference | prism, s | llama.cpp, s | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for model in models:
        shared = ["-m", model, "-f", text, "--chunks", chunks, "-t", threads]
        _run(*PRISM, *shared, "--chunks", 1)  # Compiles the kernels.
        peer = [llama_perplexity, *shared, "--no-warmup", "-fa"]
        # The first round finds whether llama.cpp is faster with flash attention or without.
        best, setting = min((_run(*peer, setting), setting) for setting in ("on", "off"))
        ours, theirs = [_run(*PRISM, *shared)], [best]
        for _ in range(rounds - 1):
            theirs.append(_run(*peer, setting))
            ours.append(_run(*PRISM, *shared))
        a = json.loads(ours[0][1].splitlines()[0])["perplexity"]
        b = _figure(best[1], "Final estimate: PPL =")
        fast, slow = (median(seconds for seconds, _ in runs) for runs in (ours, theirs))
        print(f"| {model.stem} | {a:.3f} | {b:.3f} | {a / b - 1:+.2%} ", end="")
        print(f"| {fast:.1f} | {slow:.1f} | {slow / fast:.2f} |", flush=True)


def compare_caches(llama_perplexity: Path, text: Path, models: list[Path], chunks: int = 8):
    """Mean KL divergence of each program's 8-bit attention cache from its own 16-bit one."""
    print("| Model | prism | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for model in models:
        shared = ["-m", model, "-f", text, "--chunks", chunks]
        _, ours = _run(*PRISM, *shared, "--cache-bits", 8, "--reference", model)
        with tempfile.TemporaryDirectory() as folder:
            peer = [llama_perplexity, *shared, "-fa", "on"]
            peer += ["--kl-divergence-base", Path(folder, "logits")]
            _run(*peer)
            _, theirs = _run(*peer, "--kl-divergence", "-ctk", "q8_0", "-ctv", "q8_0")
        a, b = json.loads(ours.splitlines()[0])["mean_kl"], _figure(theirs, "Mean +KLD:")
        print(f"| {model.stem} | {a:.6f} | {b:.6f} | {a / b:.2f} |", flush=True)


def _run(*command):
    """The seconds that it took, and its standard output followed by its standard error."""
    start = time.perf_counter()
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{command[0]} failed:\n{finished.stderr}")
    return time.perf_counter() - start, finished.stdout + finished.stderr


def _figure(output, label):
    return float(re.search(rf"{label} +(\S+)", output)[1])
