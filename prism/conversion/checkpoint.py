"""Reads a Hugging Face checkpoint: its JSON settings and its safetensors weights."""

import json
import re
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

# A tensor's name starts with those of whichever classes wrapped the model when it was saved.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert)\.)+")


def unsupported(what: str) -> ModelError:
    return ModelError(f"prism cannot convert {what}. Use a GGUF version of the model instead.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    content = _parse_json(path, absent={})
    if not isinstance(content, dict):
        raise ModelError(f"{path} is damaged: it does not hold a JSON object.")
    return content


def read_json_list(path: Path) -> list[dict[str, Any]]:
    """The same for a list of objects."""
    content = _parse_json(path, absent=[])
    if not isinstance(content, list) or not all(isinstance(item, dict) for item in content):
        raise ModelError(f"{path} is damaged: it does not hold a list of JSON objects.")
    return content


def _parse_json(path: Path, absent: object) -> object:
    with reading(path, ValueError):
        return json.loads(path.read_bytes()) if path.exists() else absent


def as_settings(values: Mapping[str, Any]) -> Metadata:
    """Settings with checked types. In a checkpoint, null means the same as absent."""
    return Metadata({key: value for key, value in values.items() if value is not None})


def section(settings: Metadata, key: str) -> Metadata:
    """The settings nested under `key`, if any."""
    values = settings.get(key, {})
    if not isinstance(values, dict):
        raise ModelError(f"The model's setting {key!r} must be an object, not {values!r:.40}.")
    return as_settings(values)


def size(settings: Metadata, key: str, default: int | None = None, most: int = 1 << 31) -> int:
    value = settings.integer(key) if default is None else settings.integer(key, default)
    if not 0 < value <= most:
        raise ModelError(f"The model's setting {key!r} cannot be {value}.")
    return value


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
    """The tensors by their plain names."""
    tensors = {}
    for path in (folder / name for name in shard_names(folder)):
        if not path.exists():
            raise ModelError(f"The checkpoint lacks its safetensors weights: {path} is missing.")
        with reading(path, SafetensorError), safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                shape = tuple(view.get_shape())
                tensors[_plain_name(name)] = StoredTensor(path, name, shape, view.get_dtype())
    return tensors


def _plain_name(name: str) -> str:
    """Without wrappers, and in today's words for the parts of a norm."""
    return _WRAPPERS.sub("", name).replace(".gamma", ".weight").replace(".beta", ".bias")
