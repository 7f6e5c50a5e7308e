"""KL divergence of both quantisers' files from the original, all scored by llama.cpp."""

import re
import subprocess
from pathlib import Path
from typing import Annotated

import typer

import prism

CHUNK = 512


def compare(
    llama_bin: Annotated[Path, typer.Argument(help="The folder of llama.cpp's programs.")],
    imatrix_text: Path,
    cases: Annotated[list[str], typer.Argument(help="MODEL.gguf:TYPE, from an F16 model.")],
    text: Annotated[list[Path], typer.Option(help="A text to score on. It may be repeated.")],
    work: Annotated[Path, typer.Option(help="Keeps llama.cpp's files for the next run.")],
    chunks: int = 12,
    imatrix_chunks: int = 64,
    threads: int = 2,
):
    """`prism quantize` against `llama-quantize --imatrix`, as a Markdown table."""

    def run(program, *arguments):
        command = [llama_bin / f"llama-{program}", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def score(model, *arguments):
        return run("perplexity", "-m", model, "-c", CHUNK, "-b", CHUNK, "-t", threads, *arguments)

    def divergence(model, logits):
        report = score(model, "--kl-divergence", "--kl-divergence-base", logits)
        return float(re.search(r"Mean +KLD: +(\S+)", report)[1])

    work.mkdir(exist_ok=True)
    print(
        "| Model | Type | Size | Text | llama.cpp | prism | Ratio |\n|---|---|--:|---|--:|--:|--:|"
    )
    for case in cases:
        name, _, type = case.rpartition(":")
        model = Path(name)
        imatrix, theirs, ours = (
            work / f"{model.stem}.{x}.gguf" for x in ("imatrix", f"{type}.peer", f"{type}.prism")
        )
        if not imatrix.exists():
            options = "-c", CHUNK, "--chunks", imatrix_chunks, "-t", threads, "--no-ppl"
            run("imatrix", "-m", model, "-f", imatrix_text, "-o", imatrix, *options)
        run("quantize", "--imatrix", imatrix, model, theirs, type, threads)
        prism.quantize(model, ours, type, threads=threads)
        size = ours.stat().st_size / theirs.stat().st_size
        for path in text:
            logits = work / f"{model.stem}.{path.stem}.logits"
            if not logits.exists():
                score(model, "-f", path, "--chunks", chunks, "--kl-divergence-base", logits)
            a, b = divergence(theirs, logits), divergence(ours, logits)
            cells = (
                model.stem,
                type,
                f"{size:.4f}",
                path.stem,
                f"{a:.4f}",
                f"{b:.4f}",
                f"{a / b:.2f}",
            )
            print("|", " | ".join(cells), "|", flush=True)
