"""The options that name a model and say how to load it."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import prism
from prism.cli.output import note
from prism.cli.progress import StageDisplay

_SCALED = "'--lora-scaled'"
_TUNING = (
    *("-b", "--batch-size", "-ub", "--ubatch-size", "-tb", "--threads-batch"),
    *("-np", "--parallel", "-fa", "--flash-attn"),
)
CacheBits = Annotated[
    int, Option(metavar="16|8", help="Bits in each of attention's stored values.")
]


@dataclass
class Source:
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A GGUF file, a checkpoint folder or owner/repo[:QUANT]."),
    ] = None
    model_option: Annotated[
        str | None, Option("-m", "--model", metavar="MODEL", help="Another way to give the model.")
    ] = None

    def __post_init__(self) -> None:
        if self.model and self.model_option:
            raise BadParameter("give it once, with or without -m", param_hint="MODEL")
        self.name = self.model or self.model_option or ""
        if not self.name:
            raise BadParameter("name a file, a folder or owner/repo", param_hint="MODEL")


@dataclass
class Loader(Source):
    gpu_layers: Annotated[
        str,
        Option(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            metavar="N",
            help="Layers on a GPU: a number, all or auto.",
        ),
    ] = "0"
    cpu_moe: Annotated[
        bool, Option("-cmoe", "--cpu-moe", help="Keep those layers' experts on the CPU.")
    ] = False
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 900M or 6G.  [default: what is free]")
    ] = None
    cache_bits: CacheBits = 16
    no_repack: Annotated[
        bool, Option("-nr", "--no-repack", help="Run from the mapped file: less memory, slower.")
    ] = False
    lora: Annotated[str | None, Option(metavar="FILE", help="A LoRA adapter in GGUF form.")] = None
    lora_scale: Annotated[float, Option(metavar="SCALE", help="The adapter's strength.")] = 1.0
    lora_scaled: Annotated[
        str | None, Option(metavar="FILE:SCALE", help="Both of those in one.")
    ] = None
    # These let a command line that was written for llama.cpp run.
    key_type: Annotated[str, Option("-ctk", "--cache-type-k", hidden=True)] = "f16"
    value_type: Annotated[str, Option("-ctv", "--cache-type-v", hidden=True)] = "f16"
    jinja: Annotated[bool, Option("--jinja", hidden=True)] = False
    tuning: Annotated[list[str] | None, Option(*_TUNING, hidden=True)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tuning:
            note("warning: -b, -ub, -tb, -np and -fa have no effect: prism plans its own steps")
        if self.key_type == self.value_type == "q8_0":
            self.cache_bits = 8
        elif not self.key_type == self.value_type == "f16":
            raise BadParameter("give both one type, f16 or q8_0", param_hint="'-ctk', '-ctv'")
        if not re.fullmatch("[0-9]{1,9}|all|auto", self.gpu_layers):
            raise BadParameter("it takes a number, all or auto", param_hint="'-ngl'")
        self._limit = None if self.memory_limit is None else _parse_size(self.memory_limit)
        if self.lora_scaled is not None:
            if self.lora is not None or self.lora_scale != 1:
                raise BadParameter("it replaces --lora and --lora-scale", param_hint=_SCALED)
            self.lora, _, scale = self.lora_scaled.rpartition(":")
            try:
                self.lora_scale = float(scale)
            except ValueError:
                raise BadParameter("it takes FILE:SCALE", param_hint=_SCALED) from None

    def keywords(
        self, threads: int | None, context: int, chat_template: str | None = None
    ) -> dict[str, Any]:
        """For `prism.load`. A context of 0 is the model's own."""
        return {
            "threads": thread_count(threads),
            "context": context or None,
            "gpu_layers": int(self.gpu_layers) if self.gpu_layers.isdigit() else self.gpu_layers,
            "cpu_moe": self.cpu_moe,
            "memory_limit": self._limit,
            "cache_bits": self.cache_bits,
            "repack": False if self.no_repack else None,
            "chat_template": chat_template,
            "lora": self.lora,
            "lora_scale": self.lora_scale,
        }

    def load(
        self, threads: int | None, context: int, chat_template: str | None = None
    ) -> "prism.Model":
        keywords = self.keywords(threads, context, chat_template)
        with StageDisplay() as progress:
            return prism.load(self.name, **keywords, progress=progress)


def thread_count(threads: int | None) -> int | None:
    """No more than 0 means every logical core."""
    return os.cpu_count() if threads is not None and threads <= 0 else threads


def _parse_size(text: str) -> int:
    """Its units are powers of 1024."""
    if match := re.fullmatch(r"(?i)([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(?:i?B)?", text):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))
    raise BadParameter(f"{text!r} is not a size like 900M or 6G", param_hint="'--memory-limit'")


THREADS_HELP = "Threads; 0 is every logical core.  [default: the physical cores]"
Threads = Annotated[int | None, Option("-t", "--threads", help=THREADS_HELP)]
Context = Annotated[
    int, Option("-c", "--ctx-size", "--context", help="Context in tokens; 0 is the model's own.")
]
