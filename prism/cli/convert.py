"""`prism convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import prism
from prism.cli.output import note, size
from prism.cli.progress import StageDisplay


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint folder or owner/repo.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")],
    type: Annotated[
        str | None,
        Option(
            "--type",
            "--outtype",
            help="Q8_0, F16, BF16 or F32. By default Q8_0, or F16 for an embedding model.",
        ),
    ] = None,
) -> None:
    """Convert a Hugging Face checkpoint to a GGUF file."""
    with StageDisplay() as progress:
        prism.convert(source, out, type, progress)
    note(f"Wrote {out} ({size(out.stat().st_size)})")
