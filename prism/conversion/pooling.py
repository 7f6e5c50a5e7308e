"""Carries over how a sentence-transformers checkpoint makes one vector of a text."""

from pathlib import Path

from gguf import GGUFWriter, PoolingType

from prism.conversion import layout
from prism.conversion.checkpoint import read_json, read_json_list, unsupported

# Older checkpoints have a flag for each mode, and newer ones name one.
_MODES = {
    "mean_tokens": PoolingType.MEAN,
    "mean": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def write_pooling(writer: GGUFWriter, folder: Path) -> None:
    for module in read_json_list(folder / layout.MODULES):
        kind = str(module.get("type")).rpartition(".")[-1]
        if kind == "Pooling":
            writer.add_pooling_type(_read_mode(folder, f"{module.get('path')}/{layout.CONFIG}"))
        elif kind not in ("Transformer", "Normalize"):
            raise unsupported(f"an embedding model with a {kind!r} module")


def _read_mode(folder: Path, file: str) -> PoolingType:
    if not layout.is_settings_file(file) or not (folder / file).exists():
        raise unsupported(f"an embedding model whose pooling settings, {file!r}, are not in place")
    config = read_json(folder / file)
    flags = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    mode = str(config.get("pooling_mode") or " ".join(flags)).removeprefix("pooling_mode_")
    if mode not in _MODES:
        raise unsupported(f"an embedding model that pools by {mode!r}")
    return _MODES[mode]
