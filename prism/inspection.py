"""What can be learnt of a model without loading its weights."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from prism.conversion import resolve
from prism.errors import ModelError
from prism.gguf import GgufFile, Metadata, read_gguf
from prism.progress import Progress, silent
from prism.text import Tokenizer

if TYPE_CHECKING:
    from prism.engine.capacity import MemoryNeeds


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
    memory: "MemoryNeeds | None"
    refusal: str | None
    """Why prism cannot run this file, when there is no plan."""


def inspect(
    model: str | os.PathLike[str],
    *,
    context: int | None = None,
    cache_bits: int = 16,
    progress: Progress = silent,
) -> Inspection:
    """Describe anything that `load` takes, even a file that prism cannot run.

    The memory is predicted for one sequence that fills the context.
    """
    with read_gguf(resolve(model, progress)) as file:
        tensors = [
            TensorSummary(x.name, x.format.name, x.shape, x.data.nbytes)
            for x in file.tensors.values()
        ]
        try:
            (plan, memory), refusal = _plan(file, context, cache_bits), None
        except ModelError as error:
            plan, memory, refusal = None, None, str(error)
        return Inspection(file.path, file.size, file.metadata, tensors, plan, memory, refusal)


def load_tokenizer(model: str | os.PathLike[str], *, progress: Progress = silent) -> Tokenizer:
    """A model's tokenizer alone: no weights, no kernels."""
    with read_gguf(resolve(model, progress)) as file:
        return Tokenizer(file.metadata)


def _plan(file: GgufFile, context: int | None, cache_bits: int) -> tuple[MemoryPlan, "MemoryNeeds"]:
    from prism.architectures import MAX_CONTEXT, build_decoder
    from prism.backends.cpu.layout import fused
    from prism.backends.cpu.machine import default_threads
    from prism.backends.cpu.memory import BUFFERS
    from prism.engine.capacity import predict_memory
    from prism.engine.options import number
    from prism.graph import Allocator

    if context is not None:
        context = number("context", context, int, 2, MAX_CONTEXT)
    decoder = build_decoder(file, context, cache_bits=cache_bits)
    memory = predict_memory(decoder, file.metadata, decoder.context, default_threads())
    graph = fused(decoder.graph)
    sizes = [Allocator([BUFFERS]).reserve(graph, reuse=reuse).nbytes for reuse in (True, False)]
    decoder.close()
    return MemoryPlan(decoder.tokens.shape[0], len(graph.nodes), *sizes), memory
