"""Writes a model's file whole or not at all, and never over what it is made from."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from prism.errors import ModelError, RequestError


def protect(inputs: Iterable[Path], out: Path) -> None:
    if os.path.exists(out) and any(map(out.samefile, inputs)):  # noqa: PTH110 (Path can raise)
        raise RequestError(f"{out} is part of the input. Write to another file.")


@contextmanager
def atomically(out: Path) -> Iterator[Path]:
    """A path in a scratch folder of its own. If the block succeeds, that file becomes `out`."""
    try:
        if out.is_dir():
            raise RequestError(f"{out} is a folder. Name the file to write, such as model.gguf.")
        with TemporaryDirectory(prefix=".prism-", dir=out.parent) as scratch:
            yield (draft := Path(scratch, ".draft"))
            draft.replace(out)
    except OSError as error:
        raise ModelError(f"Cannot write {out}: {error.strerror}.") from error
