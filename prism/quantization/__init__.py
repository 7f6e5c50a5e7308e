"""From a model to a smaller GGUF file that stays close to it."""

import os
from pathlib import Path
from typing import Literal

from prism.progress import Progress, silent

__all__ = ["quantize"]


def quantize(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "Q4_K_M",
    *,
    method: Literal["gptq", "rtn"] = "gptq",
    calibration: str | os.PathLike[str] | None = None,
    tokens: int = 32768,
    seed: int = 0,
    awq: bool = True,
    sdclip: bool | float = False,
    threads: int | None = None,
    progress: Progress = silent,
) -> Path:
    """Write anything that `load` takes as the GGUF file `out`, whole or not at all.

    "gptq" fits the weights to about `tokens` tokens, which the model samples by itself from `seed`
    unless `calibration` names a text file. `awq` lets it scale their columns. "rtn" only rounds.
    `sdclip` clips each row at that many standard deviations: if True 12.85, or 20 for 8 bits.
    """
    from prism.quantization.request import Request  # Brings in Numba and SciPy.

    file = None if calibration is None else Path(calibration)
    Request(type, method, file, tokens, seed, awq, sdclip, threads).run(source, Path(out), progress)
    return Path(out)
