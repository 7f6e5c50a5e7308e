"""Reads a Hugging Face checkpoint: its JSON settings and its safetensors weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that safetensors asks it for)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from prism.conversion.layout import WEIGHTS, WEIGHTS_INDEX
from prism.errors import ModelError
from prism.gguf import Metadata


def unsupported(what: str) -> ModelError:
    return ModelError(f"prism cannot convert {what}. Use a GGUF version of the model instead.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    with reading(path, ValueError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ModelError(f"{path} is damaged: it does not hold a JSON object.")
    return content


def as_settings(values: Mapping[str, Any]) -> Metadata:
    """Settings with checked types. In a checkpoint, null means the same as absent."""
    return Metadata({key: value for key, value in values.items() if value is not None})


def require(settings: Mapping[str, Any], **expected: object) -> None:
    """Refuse settings that are present with a value other than the one GGUF implies."""
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise unsupported(f"a checkpoint whose {key!r} is {settings[key]!r}")


@contextmanager
def reading(path: Path, parse_error: type[Exception]) -> Iterator[None]:
    """Blame a file for what goes wrong while a library parses it."""
    try:
        yield
    except (OSError, parse_error) as error:
        raise ModelError(f"Cannot read {path}, which may be damaged: {error}") from error


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. Slicing it reads only those rows."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        # Opened anew each time, so that the pages already read do not stay resident.
        with reading(self.path, SafetensorError), safe_open(self.path, "numpy") as file:
            values: NDArray[Any] = file.get_slice(self.name)[start:stop]
        return values


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. They need not be there yet, but their index must."""
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    places = read_json(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ModelError(f"{index} is damaged: its 'weight_map' must name files beside it.")
    return names


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for path in (folder / name for name in shard_names(folder)):
        if not path.exists():
            raise ModelError(f"The checkpoint lacks its safetensors weights: {path} is missing.")
        with reading(path, SafetensorError), safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                tensors[name] = StoredTensor(path, name, tuple(view.get_shape()), view.get_dtype())
    return tensors
