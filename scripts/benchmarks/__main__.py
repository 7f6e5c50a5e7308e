"""Compares prism with llama.cpp, side by side. Run nothing else meanwhile."""

from pathlib import Path
from typing import Annotated

import typer

from scripts.benchmarks import (
    accuracy,
    constraints,
    embedding,
    engine,
    everyday,
    perplexity,
    quantization,
    serving,
    speed,
    startup,
)

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command("speed")
def compare_speed(
    llama_bench: Path,
    cases: Annotated[
        list[str],
        typer.Argument(
            help=f"A suite ({', '.join(speed.SUITES)}), or a file or SHAPE:TYPE with optional "
            "tests: Llama-1B:Q4_K_M,p512,n64,n32@4096."
        ),
    ],
    threads: int = 2,
    rounds: int = 3,
    chart: Annotated[Path | None, typer.Option(help="Draw the ratios into this SVG.")] = None,
):
    """Prompt and decode speed, as a Markdown table."""
    results = speed.compare(llama_bench, cases, threads, rounds)
    if chart:
        speed.draw(results, chart)


app.command("startup")(startup.compare)
app.command("accuracy")(accuracy.compare)
app.command("embedding")(embedding.compare)
app.command("perplexity")(perplexity.compare)
app.command("cache")(perplexity.compare_caches)
app.command("quantization")(quantization.compare)
app.command("constraints")(constraints.constraints)
app.command("everyday")(everyday.compare)
app.add_typer(engine.app, name="engine")
app.add_typer(serving.app, name="serving")
app(prog_name="scripts/benchmark")
