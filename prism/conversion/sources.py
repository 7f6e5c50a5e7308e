"""Turns what the user typed into a GGUF file.

Opening a local or cached model must stay quick, so the hub and the converter are imported only
when there is work for them.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from prism.conversion import store
from prism.conversion.layout import CONFIG, MODULES, WEIGHTS, WEIGHTS_INDEX, is_checkpoint_file
from prism.conversion.writing import atomically, protect
from prism.errors import ModelError, RequestError
from prism.gguf.variants import default_variant, gguf_variants
from prism.progress import Progress, silent

if TYPE_CHECKING:
    from prism.gguf.hub import HubRepo

_FLOATS = ("F16", "BF16", "F32")
TYPES = ("Q8_0", *_FLOATS)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(
    model: str | os.PathLike[str], progress: Progress = silent, precise: bool = False
) -> Path:
    """The GGUF file for a path, a checkpoint folder or `owner/repo`, made or fetched if need be.

    The last two take a suffix that names a quantisation, as in `owner/repo:Q4_K_M`. Without
    one, `precise` asks for the least rounded weights there are, in place of the usual default.
    """
    source, label = os.fspath(model), ""
    if ":" in source and not _exists(source):
        source, _, label = source.rpartition(":")
    if _exists(source) and Path(source).is_dir():
        type = _checked(label) if label else "F16" if precise else ""
        return _resolve_folder(Path(source).resolve(), type, progress)
    if _exists(os.fspath(model)):
        return Path(model)
    for wanted in _FLOATS if precise and not label else [label]:
        if path := store.find(source, wanted):
            return path
    return _resolve_repository(_open_repository(model, source), label, precise, progress)


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str | None = None,
    progress: Progress = silent,
) -> Path:
    """Write a checkpoint folder or `owner/repo` as the GGUF file `out`, whole or not at all."""
    type, out, name = type and _checked(type), Path(out), os.fspath(source)
    checkpoint = Path(name) if _exists(name) else _open_repository(source, name)
    if isinstance(checkpoint, Path):
        protect(checkpoint_files(checkpoint), out)
    type = type or _default_type(checkpoint)
    _convert(checkpoint, out, type, f"Converting to {type}", progress)
    return out


def _resolve_folder(folder: Path, type: str, progress: Progress) -> Path:
    stats = [(path.name, path.stat()) for path in checkpoint_files(folder)]
    state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    fingerprint = hashlib.sha256(ascii(state).encode()).hexdigest()
    default = _default_type(folder)
    return _cached_conversion(folder, str(folder), type or default, progress, default, fingerprint)


def _resolve_repository(repo: "HubRepo", label: str, precise: bool, progress: Progress) -> Path:
    variants = gguf_variants(repo.files)
    has_checkpoint = CONFIG in repo.files and (WEIGHTS in repo.files or WEIGHTS_INDEX in repo.files)
    labels = {known.lower(): known for known in (*(TYPES if has_checkpoint else ()), *variants)}
    if not labels:
        raise ModelError(f"{repo.name} holds neither a GGUF model nor a safetensors checkpoint.")

    default = default_variant(variants) or (_default_type(repo) if has_checkpoint else None)
    if precise and not label:
        label = next((x for x in (*_FLOATS, "Q8_0") if x.lower() in labels), "")
    chosen = labels.get(label.lower()) if label else default
    if chosen is None:
        raise ModelError(
            f"{repo.name} has no {repr(label) if label else 'default'} model. "
            f"Use {repo.name}:NAME with one of {', '.join(map(repr, labels.values()))}."
        )
    if chosen not in variants:
        return _cached_conversion(repo, repo.name, chosen, progress, default)
    files = variants[chosen]
    manifest = store.Manifest(repo.name, chosen, "download", files, is_default=chosen == default)
    return store.find_or_make(
        manifest, lambda folder: repo.download(files, folder, progress), progress
    )


def _cached_conversion(
    checkpoint: "Path | HubRepo",
    source: str,
    type: str,
    progress: Progress,
    default: str | None,
    fingerprint: str = "",
) -> Path:
    file = f"{Path(source).name}-{type}.gguf"
    hint = " (add :F16 to the name to keep full precision)" if type == "Q8_0" else ""
    stage = f"Converting once to a cached {type}{hint}"
    manifest = store.Manifest(source, type, "conversion", [file], type == default, fingerprint)
    return store.find_or_make(
        manifest,
        lambda folder: _convert(checkpoint, folder / file, type, stage, progress),
        progress,
    )


def _convert(
    checkpoint: "Path | HubRepo", out: Path, type: str, stage: str, progress: Progress
) -> None:
    from prism.conversion.converter import download_checkpoint, write_gguf

    with atomically(out) as draft:
        if not isinstance(checkpoint, Path):
            checkpoint = download_checkpoint(checkpoint, draft.parent, progress)
        write_gguf(checkpoint, draft, type, stage, progress)


def _open_repository(typed: str | os.PathLike[str], name: str) -> "HubRepo":
    """Anything that looks more like a mistyped path is not sent to the hub."""
    text = os.fspath(typed)
    if not isinstance(typed, str) or not _REPOSITORY.fullmatch(name) or text.endswith(".gguf"):
        raise ModelError(f"No such file or folder: {text!r}.")
    if _exists(owner := name.partition("/")[0]):
        raise ModelError(
            f"No such file or folder: {text!r}. It counts as a path and not as a model on the "
            f"hub, because {owner!r} exists in the current folder."
        )
    from prism.gguf.hub import HubRepo

    return HubRepo(name)


def checkpoint_files(folder: Path) -> list[Path]:
    if not _exists(os.fspath(folder / CONFIG)):
        raise ModelError(f"{folder} is not a checkpoint, which is a directory that has a {CONFIG}.")
    paths = sorted([*folder.glob("*"), *folder.glob("*/*.jinja"), *folder.glob("*/*.json")])
    names = {path: path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    return [path for path, name in names.items() if is_checkpoint_file(name)]


def _default_type(checkpoint: "Path | HubRepo") -> str:
    """Q8_0 is the fastest, but it moves the embedding of a short text to a cosine of 0.998."""
    if isinstance(checkpoint, Path):
        embeds = (checkpoint / MODULES).exists()
    else:
        embeds = MODULES in checkpoint.files
    return "F16" if embeds else "Q8_0"


def _checked(type: str) -> str:
    if type.upper() not in TYPES:
        raise RequestError(f"A checkpoint converts to {', '.join(TYPES)}, but not to {type!r}.")
    return type.upper()


def _exists(path: str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path takes "" for ".", and raises on long names)
