"""Writes a model's file whole or not at all, and never over what it is made from."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from prism.errors import ModelError, RequestError

UNFINISHED = ".unfinished"
_WORK = "prism-"


def protect(inputs: Iterable[Path], out: Path) -> None:
    if os.path.exists(out) and any(map(out.samefile, inputs)):  # noqa: PTH110 (Path can raise)
        raise RequestError(f"{out} is part of the input. Write to another file.")


@contextmanager
def atomically(out: Path) -> Iterator[Path]:
    """A path in a scratch folder of its own. If the block succeeds, that file becomes `out`."""
    try:
        if out.exists() and not out.is_file():
            kind = "a folder" if out.is_dir() else "a device or a pipe"
            raise RequestError(f"{out} is {kind}. Name the file to write, such as model.gguf.")
        with _claimed(out) as folder, TemporaryDirectory(prefix=_WORK, dir=folder) as scratch:
            yield (draft := Path(scratch, ".draft"))
            persist(draft)
            draft.replace(out)
    except OSError as error:
        raise ModelError(f"Cannot write {out}: {error.strerror}.") from error


def persist(path: Path) -> None:
    """Without this before a rename, a power cut can leave the new name on a file with holes."""
    with path.open("r+b") as file:
        os.fsync(file)


@contextmanager
def _claimed(out: Path) -> Iterator[Path]:
    """A folder beside `out`. It is named after that, so a run finds what a killed one left."""
    from filelock import lock_descriptor  # Slow to import, and opening a model needs no lock.

    folder = out.with_name(out.name + UNFINISHED)
    folder.mkdir(exist_ok=True)
    lock, is_ours = folder / "prism.lock", True
    try:
        with lock.open("ab") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                is_ours = lock_descriptor(file.fileno(), blocking=False)
            if not is_ours:
                raise RequestError(f"Another process is writing {out}.")
            for leftover in folder.glob(f"{_WORK}*"):
                shutil.rmtree(leftover)
            yield folder
    finally:
        if is_ours:
            with suppress(OSError):
                lock.unlink(missing_ok=True)
                folder.rmdir()
