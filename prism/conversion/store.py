"""The cache of downloaded and converted models.

Each model has a folder with a manifest. It is filled under another name and then renamed, so a
reader needs no lock and never sees half a model.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from prism.cache import cache_folder
from prism.conversion.writing import UNFINISHED, persist
from prism.errors import ModelError
from prism.progress import Progress, silent

_MANIFEST = "manifest.json"

Kind = Literal["download", "conversion", "unfinished"]


@dataclass(frozen=True)
class CachedModel:
    """A model in the cache. An unfinished one is being made, or was left by a killed process."""

    name: str
    path: Path
    size: int
    kind: Kind


@dataclass(frozen=True)
class Manifest:
    """What a folder of the cache holds."""

    source: str
    label: str
    kind: Kind
    files: list[str]
    is_default: bool
    fingerprint: str = ""
    """Of a local checkpoint, to notice when it changes."""

    @property
    def name(self) -> str:
        return f"{self.source}:{self.label}"

    def answers_to(self, source: str, label: str) -> bool:
        """Whether a user means this model. An empty label asks for the source's default."""
        is_local = bool(self.fingerprint)
        same_source = source == self.source if is_local else source.lower() == self.source.lower()
        return same_source and (label.lower() == self.label.lower() if label else self.is_default)


def find(source: str, label: str, fingerprint: str = "") -> Path | None:
    """The first file of a model, if the cache holds all of it."""
    for folder, manifest in _entries():
        paths = [folder / file for file in manifest.files]
        is_wanted = manifest.answers_to(source, label) and manifest.fingerprint == fingerprint
        if is_wanted and folder.suffix != UNFINISHED and all(map(Path.is_file, paths)):
            return paths[0]
    return None


def find_or_make(manifest: Manifest, fill: Callable[[Path], object], progress: Progress) -> Path:
    """The first file of a model. `fill` writes its files into a folder, in one process only."""
    wanted = manifest.source, manifest.label, manifest.fingerprint
    if path := find(*wanted):
        return path
    folder = _folder_for(manifest.name)
    with _locked(folder, progress):
        if path := find(*wanted):
            return path
        staging = folder.with_suffix(UNFINISHED)
        _delete(staging)
        try:
            staging.mkdir()
            (staging / _MANIFEST).write_text(json.dumps(asdict(manifest)))
            fill(staging)
            for file in (_MANIFEST, *manifest.files):
                persist(staging / file)
            _delete(folder)
            staging.rename(folder)
        finally:
            _delete(staging)
    return folder / manifest.files[0]


def cached_models() -> list[CachedModel]:
    """Everything that prism has downloaded or converted, in order of name."""
    return sorted((_describe(*entry) for entry in _entries()), key=lambda model: model.name)


def remove_model(name: str) -> None:
    """Delete a model from the cache, by its listed name. Without a suffix, the default one."""
    source, _, label = name.rpartition(":")
    folders = [
        folder
        for folder, manifest in _entries()
        if manifest.answers_to(source, label) or manifest.answers_to(name, "")
    ]
    if not folders:
        raise ModelError(f"No cached model is named {name!r}. `prism models` lists them.")
    for folder in folders:
        with _locked(folder):
            _delete(folder)


def _entries() -> Iterator[tuple[Path, Manifest]]:
    for path in cache_folder("models").glob(f"*/{_MANIFEST}"):
        # A manifest may be damaged, another program's, or removed at this very moment.
        with suppress(OSError, ValueError, TypeError):
            yield path.parent, Manifest(**json.loads(path.read_bytes()))


def _describe(folder: Path, manifest: Manifest) -> CachedModel:
    size = 0
    with suppress(FileNotFoundError):  # Another process may be at work in the folder.
        for path in filter(Path.is_file, folder.rglob("*")):
            size += path.stat().st_size
    kind: Kind = "unfinished" if folder.suffix == UNFINISHED else manifest.kind
    return CachedModel(manifest.name, folder / manifest.files[0], size, kind)


def _folder_for(name: str) -> Path:
    readable = re.sub(r"\W+", "-", name, flags=re.ASCII)[-48:].strip("-")
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return cache_folder("models") / f"{readable}-{digest}"


@contextmanager
def _locked(folder: Path, progress: Progress = silent) -> Iterator[None]:
    from filelock import FileLock, Timeout  # Slow to import, and finding a model needs no lock.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            progress("Waiting for another process to prepare this model", 0, 0)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache in {folder.parent}: {error.strerror}. "
            "Set PRISM_CACHE to use another folder."
        ) from error


def _delete(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
