"""What can be learnt of a model without loading its weights."""

import os
from dataclasses import dataclass
from pathlib import Path

from prism.conversion import resolve
from prism.errors import ModelError
from prism.gguf import GgufFile, Metadata, read_gguf
from prism.progress import Progress, silent
from prism.text import Tokenizer


@dataclass(frozen=True)
class TensorSummary:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class MemoryPlan:
    """The intermediate tensors of the largest step, as the allocator places them."""

    step_tokens: int
    nodes: int
    nbytes: int
    nbytes_without_reuse: int


@dataclass(frozen=True)
class Inspection:
    path: Path
    nbytes: int
    metadata: Metadata
    tensors: list[TensorSummary]
    plan: MemoryPlan | None
    refusal: str | None
    """Why prism cannot run this file, when there is no plan."""


def inspect(model: str | os.PathLike[str], *, progress: Progress = silent) -> Inspection:
    """Describe anything that `load` takes, even a file that prism cannot run."""
    with read_gguf(resolve(model, progress)) as file:
        tensors = [
            TensorSummary(x.name, x.format.name, x.shape, x.data.nbytes)
            for x in file.tensors.values()
        ]
        try:
            plan, refusal = _plan(file), None
        except ModelError as error:
            plan, refusal = None, str(error)
        return Inspection(file.path, file.size, file.metadata, tensors, plan, refusal)


def load_tokenizer(model: str | os.PathLike[str], *, progress: Progress = silent) -> Tokenizer:
    """A model's tokenizer alone: no weights, no kernels."""
    with read_gguf(resolve(model, progress)) as file:
        return Tokenizer(file.metadata)


def _plan(file: GgufFile) -> MemoryPlan:
    from prism.architectures import build_decoder
    from prism.backends.cpu.memory import BUFFERS
    from prism.graph import Allocator
    from prism.graph.fusion import fuse

    decoder = build_decoder(file)
    graph = fuse(decoder.graph)
    sizes = [Allocator([BUFFERS]).reserve(graph, reuse=reuse).nbytes for reuse in (True, False)]
    decoder.close()
    return MemoryPlan(decoder.tokens.shape[0], len(graph.nodes), *sizes)
