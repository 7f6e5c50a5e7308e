"""Writes a checkpoint as a GGUF file, a slice of a tensor at a time."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from prism.conversion import layout
from prism.conversion.checkpoint import (
    StoredTensor,
    as_settings,
    read_json,
    shard_names,
    stored_tensors,
    unsupported,
)
from prism.conversion.families import plan_conversion
from prism.conversion.pooling import write_pooling
from prism.conversion.recipe import Recipe, Rule, Transform
from prism.conversion.vocabulary import write_vocabulary
from prism.errors import ModelError
from prism.progress import Progress

if TYPE_CHECKING:
    from prism.gguf.hub import HubRepo

_SLICE_WEIGHTS = 1 << 20
_SMALL_TABLES = ("position_embd.weight", "token_types.weight")


def download_checkpoint(repo: "HubRepo", parent: Path, progress: Progress) -> Path:
    """Fetch what `write_gguf` reads into a new folder under `parent`, and return that."""
    folder = parent / Path(repo.name).name
    is_sharded = layout.WEIGHTS not in repo.files
    first = [layout.CONFIG, layout.WEIGHTS_INDEX] if is_sharded else [layout.CONFIG]
    repo.download(first, folder)
    plan_conversion(as_settings(read_json(folder / layout.CONFIG)))  # Refuse before the long wait.
    settings = [file for file in repo.files if layout.is_settings_file(file) and file not in first]
    repo.download([*settings, *shard_names(folder)], folder, progress)
    return folder


def write_gguf(folder: Path, path: Path, type: str, stage: str, progress: Progress) -> None:
    """Convert the checkpoint in `folder`. Progress counts the bytes of tensors written."""
    writer, recipe = plan_conversion(as_settings(read_json(folder / layout.CONFIG)))
    tensors = list(_plan_tensors(recipe, stored_tensors(folder), TensorType[type]))
    for tensor in tensors:
        shape, size = tensor.shape, tensor.size
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.float32), size, tensor.type)
    _write_general(writer, folder, type)
    write_pooling(writer, folder)
    write_vocabulary(writer, folder, recipe.vocabulary_size)

    done, total = 0, sum(tensor.size for tensor in tensors)
    progress(stage, done, total)
    _write_header(writer, path)
    # The writer takes only whole tensors, so their data is appended here.
    with path.open("ab") as file:
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            for encoded in tensor.encoded_slices():
                done += file.write(encoded.data)
                progress(stage, done, total)
        writer.write_padding(file, file.tell())


@dataclass(frozen=True)
class _Tensor:
    """A tensor of the GGUF file, and where its values come from."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    source: StoredTensor | NDArray[Any]
    transform: Transform | None = None
    transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def encoded_slices(self) -> Iterator[NDArray[Any]]:
        rows = self.source[:].T if self.transposed else self.source
        rows = self.transform(rows[:]) if self.transform else rows
        step = max(1, _SLICE_WEIGHTS // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            yield self._encode(rows[start : start + step].astype(np.float32, order="C"))

    def _encode(self, values: NDArray[np.float32]) -> NDArray[Any]:
        if not np.isfinite(values).all():
            raise ModelError(f"The weights for {self.name!r} are not all finite.")
        try:
            with np.errstate(over="raise"):
                return gguf.quantize(values, self.type)
        except FloatingPointError as error:
            raise ModelError(
                f"The weights for {self.name!r} do not fit in {self.type.name}. Convert to BF16."
            ) from error


def _plan_tensors(
    recipe: Recipe, stored: dict[str, StoredTensor], type: TensorType
) -> Iterator[_Tensor]:
    rules = [rule for module in recipe.rules for rule in module.tensors()]
    for name in sorted(stored.keys() - {rule.source for rule in rules}):
        if not any(fnmatchcase(name, pattern) for pattern in recipe.ignored):
            raise unsupported(f"a checkpoint with the tensor {stored[name].name!r}")
    for name, values in recipe.computed.items():
        yield _Tensor(name, values.shape, TensorType.F32, values)
    for rule in rules:
        tensor = stored.get(rule.source)
        if tensor is None:
            if rule.optional:
                continue
            raise ModelError(f"The checkpoint lacks the tensor {rule.source!r}.")
        if tensor.dtype not in ("F32", "F16", "BF16"):
            raise unsupported(f"the tensor {tensor.name!r}, whose type is {tensor.dtype}")
        expected = rule.shape[::-1] if rule.transposed else rule.shape
        if tensor.shape != expected:
            raise ModelError(
                f"The tensor {tensor.name!r} has the shape {tensor.shape}, "
                f"but {layout.CONFIG} implies {expected}."
            )
        own_type = _type_for(rule, type)
        yield _Tensor(rule.target, rule.shape, own_type, tensor, rule.transform, rule.transposed)


def _type_for(rule: Rule, wanted: TensorType) -> TensorType:
    """As llama.cpp expects: vectors and small tables are F32, and rows of part blocks F16."""
    if len(rule.shape) == 1 or rule.target in _SMALL_TABLES:
        return TensorType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if rule.shape[-1] % block else wanted


def _write_general(writer: gguf.GGUFWriter, folder: Path, type: str) -> None:
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(folder.resolve().name)
    writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    generation = as_settings(read_json(folder / layout.GENERATION_CONFIG))
    if "top_k" in generation:
        writer.add_sampling_top_k(generation.integer("top_k"))
    for key, add in {
        "temperature": writer.add_sampling_temp,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }.items():
        if key in generation:
            add(generation.real(key))


def _write_header(writer: gguf.GGUFWriter, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (struct.error, OverflowError, ValueError) as error:
        raise ModelError(f"A setting of the checkpoint does not fit in GGUF: {error}") from error
    finally:
        writer.close()
