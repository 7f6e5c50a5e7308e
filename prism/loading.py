"""Opens a model, on the hardware that a caller allows."""

import math
import os
from contextlib import nullcontext
from dataclasses import replace

from prism.architectures import MAX_CONTEXT, Decoder, build_decoder
from prism.backends.cpu.machine import default_threads
from prism.backends.hardware import GpuLayers, Hardware
from prism.conversion import resolve
from prism.engine.capacity import mebibytes, predict_memory, runtime_bytes
from prism.engine.options import flag, number
from prism.errors import RequestError
from prism.gguf import Metadata, read_gguf
from prism.model import MAX_THREADS, Model
from prism.progress import Progress, silent

MAX_LORA_SCALE = 1e6


def load(
    model: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    gpu_layers: GpuLayers = 0,
    cpu_moe: bool = False,
    memory_limit: int | None = None,
    cache_bits: int = 16,
    repack: bool | None = None,
    chat_template: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    lora_scale: float = 1.0,
    progress: Progress = silent,
) -> Model:
    """Open a GGUF file, a checkpoint folder, "owner/repo" or "owner/repo:QUANT".

    `threads` defaults to the cores that this process may use, and `context` to the length that the
    model was trained on; memory follows the length in use, up to `memory_limit` bytes or what is
    free. `gpu_layers` is a number, "all" or "auto", and `cpu_moe` keeps their experts on the CPU.
    `cache_bits=8` halves attention's state. `repack=False` runs from the mapped file, slowly, which
    is the default only for a model larger than memory. `chat_template` is Jinja source that
    replaces the file's. `lora` is an adapter's GGUF file, and `lora_scale` its strength.
    `progress(stage, done, total)` hears of each slow stage.
    """
    if threads is not None:
        threads = number("threads", threads, int, 1, MAX_THREADS)
    if context is not None:
        context = number("context", context, int, 2, MAX_CONTEXT)
    if gpu_layers not in ("all", "auto"):
        gpu_layers = number('gpu_layers, unless "all" or "auto",', gpu_layers, int, 0, math.inf)
    if memory_limit is not None:
        memory_limit = number("memory_limit", memory_limit, int, 1, math.inf)
    lora_scale = number("lora_scale", lora_scale, float, -MAX_LORA_SCALE, MAX_LORA_SCALE)
    if lora is None and lora_scale != 1:
        raise RequestError("there is a LoRA scale, but no adapter to apply it to")
    if repack is not None:
        repack = flag("repack", repack)
    threads, cpu_moe = threads or default_threads(), flag("cpu_moe", cpu_moe)
    hardware = Hardware(threads, memory_limit, repack, gpu_layers, cpu_moe, context)
    with (
        nullcontext() if lora is None else read_gguf(lora) as adapter,
        read_gguf(resolve(model, progress)) as file,
    ):
        decoder = build_decoder(file, context, adapter, lora_scale, cache_bits)
    try:
        hardware = _within_limit(hardware, decoder, file.metadata)
        return Model(file, decoder, hardware, chat_template, progress)
    except BaseException:
        decoder.close()
        raise


def _within_limit(hardware: Hardware, decoder: Decoder, metadata: Metadata) -> Hardware:
    """The program's part of the limit. A model that cannot fit is refused before it is read."""
    if (limit := hardware.memory_limit) is None:
        return hardware
    if not hardware.gpu_layers:
        needs = predict_memory(decoder, metadata, 1, hardware.threads, hardware.repack is not False)
        if needs.total > limit:
            raise RequestError(
                f"the memory limit is {mebibytes(limit)}, but this model needs at least "
                f"{mebibytes(needs.total)}, of which {mebibytes(needs.weights)} are weights"
            )
    return replace(hardware, memory_limit=limit - runtime_bytes(metadata))
