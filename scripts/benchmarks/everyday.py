"""Commands and calls other than plain generation, on small inputs and very large ones."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import prism

SCHEMA = {
    "type": "object",
    "properties": {f"field_{n}": {"type": ["string", "integer"]} for n in range(300)},
}


def compare(peer: Path, model: Path, text: Path, rounds: int = 3):
    """`peer` is the folder of llama.cpp's programs. The model needs a chat template."""
    print("| Work | prism, s | llama.cpp, s |\n|---|--:|--:|")
    prose = text.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.txt")
        large.write_text((prose * (10**7 // len(prose) + 1))[: 10**7], encoding="utf-8")
        for name, (ours, theirs) in _commands(model, large).items():
            works = [_command(sys.executable, "-m", "prism", *ours)]
            works += [_command(peer / theirs[0], *theirs[1:])] if theirs else []
            _report(name, works, rounds)
    _report("`prism.load`, then close", [lambda: prism.load(model).close()], rounds)
    with prism.load(model) as loaded:
        for name, work in _calls(loaded, prose).items():
            _report(name, [work], rounds)


def _commands(model, large):
    short, long = ["-m", model, "-p", "Hello"], ["-m", model, "-f", large, "--ids"]
    return {
        "`--help`": (["--help"], ["llama-completion", "--help"]),
        "`inspect`": (["inspect", model], None),
        "`tokenize` one word": (["tokenize", *short], ["llama-tokenize", *short]),
        "`tokenize` 10 MB": (["tokenize", *long], ["llama-tokenize", *long]),
    }


def _calls(model, prose):
    def talk(turns):
        roles = ("user", "assistant")
        parts = (prose[200 * n : 200 * n + 200] for n in range(2 * turns - 1))
        return [{"role": roles[n % 2], "content": part} for n, part in enumerate(parts)]

    tokens = model.tokenize(prose[:20_000])
    return {
        "Render and tokenize a chat of 1 turn": lambda: model.count_tokens(talk(1)),
        "The same, of 50": lambda: model.count_tokens(talk(50)),
        "The same, of 500": lambda: model.count_tokens(talk(500)),
        "`logits` of 1 token": lambda: model.logits(tokens[:1]),
        "`logits` of 2,048": lambda: model.logits(tokens[:2048]),
        "First token under a schema of 300 fields": lambda: model.generate(
            "JSON:", schema=SCHEMA, max_tokens=1
        ),
    }


def _command(*arguments):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # As in an installed package.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return lambda: subprocess.run(arguments, env=environment, check=True, **quiet)


def _report(name, works, rounds):
    def seconds(work):
        start = perf_counter()
        work()
        return perf_counter() - start

    runs = [[seconds(work) for work in works] for _ in range(rounds)]
    cells = [f"{median(times):.3g}" for times in zip(*runs, strict=True)]
    print(f"| {name} | {' | '.join([*cells, ''][:2])} |", flush=True)
