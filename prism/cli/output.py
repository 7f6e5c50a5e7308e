"""Results go to stdout and remarks to stderr. No text can send a command to a terminal."""

import io
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

# Control characters but for tab and newline, and the surrogates that stand for invalid UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 10_000


def write(text: str) -> None:
    """A pipe or a file gets the text exactly as it is."""
    shown = printable(text.replace("\r", "")) if sys.stdout.isatty() else text
    try:
        print(shown, end="", flush=True)
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # Or Python would try again at exit, and complain.
        raise


def note(text: str) -> None:
    """Work goes on even if nobody can hear of it."""
    try:
        print(_one_line(text), file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = io.StringIO()


def write_json(value: object) -> None:
    write(json.dumps(_plain(value), allow_nan=False) + "\n")


def write_table(rows: Iterable[Iterable[object]], *headers: str) -> None:
    """A header that starts with ">" aligns its column to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(headers))
    for header in headers:
        is_number = header.startswith(">")
        table.add_column(header.lstrip(">"), justify="right" if is_number else "left")
    for row in rows:
        table.add_row(*(Text(_one_line(str(cell)), overflow="fold") for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, color_system=None)
    with console.capture() as capture:
        console.print(table)
    write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{nbytes} B"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def _plain(value: Any) -> Any:
    """JSON has no arrays of NumPy's, no paths, no NaN and no text that is not Unicode."""
    match value:
        case str():
            return value.encode(errors="surrogateescape").decode(errors="replace")
        case float() if not math.isfinite(value):
            return str(value)
        case int() | float() | None:
            return value
        case Mapping():
            return {_plain(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return _plain(value.tolist() if hasattr(value, "tolist") else str(value))
