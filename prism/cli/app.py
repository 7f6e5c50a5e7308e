"""Gathers the commands, and turns each failure or warning into one line."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Annotated

import typer

import prism
from prism.cli import (
    batch,
    bench,
    chat,
    convert,
    embed,
    inspect,
    models,
    perplexity,
    quantize,
    run,
    serve,
    tokenize,
)
from prism.cli.groups import with_groups
from prism.cli.output import note, write

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Importing rich would take longer than all the rest of `--help`.
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
for command in (
    run.run,
    chat.chat,
    serve.serve,
    batch.batch,
    embed.embed,
    inspect.inspect,
    tokenize.tokenize,
    convert.convert,
    quantize.quantize,
    perplexity.perplexity,
    models.models,
    bench.bench,
):
    app.command()(with_groups(command))


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Run GGUF language models on a CPU."""
    if version or not context.invoked_subcommand:
        write(f"prism {prism.__version__}\n" if version else f"{context.get_help()}\n")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line, by default the process's own, and give its exit status."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    _prepare_streams()
    if sys.stdout is None:
        return _fail("standard output is closed")
    warn_once = cache(lambda message: note(f"warning: {message}"))
    try:
        with warnings.catch_warnings(action="always", category=prism.PrismWarning):
            warnings.showwarning = lambda message, *place, **details: warn_once(str(message))
            command = typer.main.get_command(app)
            return int(command.main(arguments, "prism", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except prism.PrismError as error:
        return _fail(str(error))
    except OSError as error:
        reason = error.strerror or str(error)
        return _fail(f"{error.filename}: {reason}" if error.filename else reason)
    except UnicodeDecodeError as error:
        return _fail(f"the input is not UTF-8 text: {error}")
    except MemoryError:
        return _fail("out of memory")


def _prepare_streams() -> None:
    # Each is None if the caller closed it.
    sys.stdin, sys.stderr = sys.stdin or io.StringIO(), sys.stderr or io.StringIO()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def _fail(message: str, status: int = 1) -> int:
    note(f"error: {message}")
    return status
