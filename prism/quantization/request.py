"""Checks what was asked for, and runs the steps of a quantisation in order."""

import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from prism.architectures import Decoder, build_decoder
from prism.backends.cpu.machine import default_threads
from prism.conversion import resolve
from prism.conversion.layout import CONFIG
from prism.conversion.sources import checkpoint_files
from prism.conversion.writing import atomically, protect
from prism.engine.options import flag, number
from prism.errors import PrismWarning, RequestError
from prism.formats import BlockFormat, Format
from prism.gguf import GgufFile, read_gguf
from prism.gguf.draft import Draft
from prism.gguf.splits import part_names
from prism.loading import load
from prism.model import MAX_THREADS
from prism.progress import Progress
from prism.quantization.calibration import Sequences, from_text, read_text, sample, scramble
from prism.quantization.fitting import fit_model
from prism.quantization.mixes import MIXES, choose_formats, find_mix
from prism.quantization.rounding import Rounder, check_weights
from prism.text import Tokenizer

_LONGEST_SEQUENCE, _MOST_TOKENS = 512, 1 << 20
_QUANTIZATION_VERSION = 2
_LARGE_BLOCK = 16 << 20


@dataclass
class Request:
    mix: str
    method: str
    calibration: Path | None
    tokens: int
    seed: int
    awq: bool
    sdclip: bool | float
    threads: int | None

    def __post_init__(self) -> None:
        self.mix = find_mix(self.mix)
        if self.method not in ("gptq", "rtn"):
            raise RequestError(f"method must be 'gptq' or 'rtn', not {self.method!r}")
        if self.method == "rtn" and self.calibration:
            raise RequestError("the method 'rtn' takes no calibration text")
        self.tokens = number("tokens", self.tokens, int, 1, _MOST_TOKENS)
        self.seed = number("seed", self.seed, int, 0, math.inf)
        self.awq = flag("awq", self.awq)
        if not isinstance(self.sdclip, bool):
            self.sdclip = number("sdclip", self.sdclip, float, 0.1, 1000)
        threads = default_threads() if self.threads is None else self.threads
        self._threads: int = number("threads", threads, int, 1, MAX_THREADS)

    def run(self, model: str | os.PathLike[str], out: Path, progress: Progress) -> None:
        # Once it has freed a large block, glibc stops giving smaller ones back after each use.
        np.empty(_LARGE_BLOCK, np.uint8)
        text = read_text(self.calibration) if self.calibration else None
        with atomically(out) as path, read_gguf(resolve(model, progress, precise=True)) as source:
            protect(self._inputs(os.fspath(model), source.path), out)
            decoder = build_decoder(source)  # This refuses what prism cannot run.
            decoder.close()
            formats = choose_formats(source, self.mix, calibrated=self.method == "gptq")
            _warn_of_rounding_twice(source, formats)
            with ThreadPoolExecutor(self._threads) as pool:
                check_weights(source, formats, pool, progress)
            sequences = self._sequences(source, decoder, text, progress)
            changes = {
                "general.quantization_version": _QUANTIZATION_VERSION,
                "general.file_type": MIXES[self.mix],
            }
            # BLAS would cut its sums by its number of threads, and the result would depend on it.
            with (
                Draft(path, source, formats, changes) as draft,
                threadpool_limits(1),
                ThreadPoolExecutor(self._threads) as pool,
            ):
                report = partial(progress, f"Quantising to {self.mix}")
                rounder = Rounder(source, draft, pool, self.sdclip, report)
                if sequences:
                    fit_model(rounder, sequences, self._threads, self.awq)
                else:
                    rounder.fill_whole(source.tensors)

    def _inputs(self, name: str, file: Path) -> list[Path]:
        paths = list(map(file.with_name, part_names(file.name)))
        for folder in (name, name.rpartition(":")[0]):
            if folder and Path(folder, CONFIG).is_file():
                paths += checkpoint_files(Path(folder))
        return [path for path in (*paths, self.calibration) if path and path.exists()]

    def _sequences(
        self, source: GgufFile, decoder: Decoder, text: str | None, progress: Progress
    ) -> Sequences:
        length = min(_LONGEST_SEQUENCE, decoder.context, self.tokens)
        count = self.tokens // length
        if self.method == "rtn":
            return []
        if text:
            return from_text(text, Tokenizer(source.metadata), count, length)
        if decoder.is_encoder:
            tokenizer = Tokenizer(source.metadata)
            return scramble(tokenizer, decoder.vocabulary, count, length, self.seed)
        with load(source.path, threads=self._threads, progress=progress) as model:
            return sample(model, count, length, self.seed, progress)


def _warn_of_rounding_twice(source: GgufFile, formats: dict[str, Format]) -> None:
    for name, tensor in source.tensors.items():
        if isinstance(tensor.format, BlockFormat) and tensor.format != formats[name]:
            warnings.warn(
                f"{source.path} is already quantised ({name!r} is {tensor.format}), so errors "
                "will add up; start from F16 or BF16 weights if you have them",
                PrismWarning,
                stacklevel=4,
            )
            return
