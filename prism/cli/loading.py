"""The options that name a model and say how to load it."""

import os
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, BadParameter, Option

import prism
from prism.cli.progress import StageDisplay

_SCALED = "'--lora-scaled'"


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
        Option("-ngl", "--gpu-layers", "--n-gpu-layers", metavar="N", help="Layers on a GPU."),
    ] = "0"
    no_repack: Annotated[
        bool, Option("-nr", "--no-repack", help="Run from the mapped file: less memory, slower.")
    ] = False
    lora: Annotated[str | None, Option(metavar="FILE", help="A LoRA adapter in GGUF form.")] = None
    lora_scale: Annotated[float, Option(metavar="SCALE", help="The adapter's strength.")] = 1.0
    lora_scaled: Annotated[
        str | None, Option(metavar="FILE:SCALE", help="Both of those in one.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_layers != "0":
            raise BadParameter("prism has no GPU backend, so it must be 0", param_hint="'-ngl'")
        if self.lora_scaled is not None:
            if self.lora is not None or self.lora_scale != 1:
                raise BadParameter("it replaces --lora and --lora-scale", param_hint=_SCALED)
            self.lora, _, scale = self.lora_scaled.rpartition(":")
            try:
                self.lora_scale = float(scale)
            except ValueError:
                raise BadParameter("it takes FILE:SCALE", param_hint=_SCALED) from None

    def load(
        self, threads: int | None, context: int, chat_template: str | None = None
    ) -> "prism.Model":
        """No more than 0 threads means every logical core, and a context of 0 the model's own."""
        if threads is not None and threads <= 0:
            threads = os.cpu_count()
        with StageDisplay() as progress:
            return prism.load(
                self.name,
                threads=threads,
                context=context or None,
                chat_template=chat_template,
                repack=False if self.no_repack else None,
                lora=self.lora,
                lora_scale=self.lora_scale,
                progress=progress,
            )


THREADS_HELP = "Threads; 0 is every logical core.  [default: the physical cores]"
Threads = Annotated[int | None, Option("-t", "--threads", help=THREADS_HELP)]
Context = Annotated[
    int, Option("-c", "--ctx-size", "--context", help="Context in tokens; 0 is the model's own.")
]
