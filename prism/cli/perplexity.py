"""`prism perplexity`"""

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from prism.cli.loading import Loader, Threads
from prism.cli.output import AsJson, write_json, write_table
from prism.cli.progress import StageDisplay
from prism.cli.prompts import Prompt


def perplexity(
    loader: Loader,
    prompt: Prompt,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="Also give the KL divergence from this model.")
    ] = None,
    chunk: Annotated[
        int, Option("-c", "--ctx-size", "--context", min=8, help="Tokens in each chunk.")
    ] = 512,
    chunks: Annotated[int, Option(help="The most chunks to score; -1 is all.")] = -1,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure how well a model predicts a text, in the way that llama.cpp does."""
    text = prompt.read()
    with ExitStack() as stack:
        model, other = stack.enter_context(loader.load(threads, chunk)), None
        if reference is not None:
            other = stack.enter_context(_plain(loader, reference).load(threads, chunk))
        result = model.perplexity(
            text,
            reference=other,
            chunk=chunk,
            chunks=None if chunks == -1 else chunks,
            progress=stack.enter_context(StageDisplay()),
        )
    if as_json:
        write_json(asdict(result))
        return
    rows = {
        "Perplexity": f"{result.perplexity:.4f} +/- {result.standard_error:.4f}",
        "Chunks": f"{result.chunks} of {chunk} tokens",
        "Tokens scored": f"{result.tokens}",
    }
    if other:
        rows |= {
            "Reference perplexity": f"{result.reference_perplexity:.4f}",
            "Mean KL": f"{result.mean_kl:.6f}",
            "99th-percentile KL": f"{result.p99_kl:.6f}",
            "Same top token": f"{result.top_agreement:.2%}",
        }
    write_table(rows.items())


def _plain(loader: Loader, model: str) -> Loader:
    """With no adapter and a 16-bit cache, so a file as its own reference shows their effect."""
    loader = replace(loader, cache_bits=16, lora=None, lora_scale=1, lora_scaled=None)
    return replace(loader, model=model, model_option=None)
