"""From the start of a process to its first token, and the memory that takes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

QUESTION = "What is the capital of France?"


def compare(llama_completion: Path, model: Path, threads: int = 2, rounds: int = 7):
    """Time to the first token, compile time and peak memory. The model needs a vocabulary."""
    shared = ["-m", model, "-p", QUESTION, "-n", "8", "-t", str(threads)]
    ours = [sys.executable, "-m", "prism", "run", *shared]
    theirs = [llama_completion, *shared, "-st", "--no-display-prompt", "--no-warmup"]
    with tempfile.TemporaryDirectory() as cache:
        cold, cold_peak = _first_output(ours, cache)
        runs = [(_first_output(ours, cache), _first_output(theirs, cache)) for _ in range(rounds)]
    print(f"file: {model.stat().st_size / 2**20:.0f} MiB")
    print(f"prism, compiling its kernels: {cold:.2f} s, peak {cold_peak / 2**20:.0f} MiB")
    for name, samples in zip(("prism", "llama.cpp"), zip(*runs, strict=True), strict=True):
        seconds, peak = map(median, zip(*samples, strict=True))
        print(f"{name}: {seconds:.2f} s, peak {peak / 2**20:.0f} MiB")


def _first_output(command, cache):
    environment = {**os.environ, "PRISM_CACHE": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, **quiet) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or not first:
        sys.exit(f"{command[0]} gave no answer")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
