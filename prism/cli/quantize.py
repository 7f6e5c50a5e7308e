"""`prism quantize`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import prism
from prism.cli.loading import Threads, thread_count
from prism.cli.output import note, size
from prism.cli.progress import StageDisplay

_TYPES = (
    "Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, IQ4_NL, IQ4_XS, Q3_K_L, "
    "Q3_K_M, Q3_K_S, Q2_K, Q2_K_S or Q2_0."
)


def quantize(
    model: Annotated[
        str, Argument(metavar="IN", help="A GGUF file, a checkpoint folder or owner/repo[:QUANT].")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")],
    type: Annotated[str, Option("--type", metavar="TYPE", help=_TYPES)] = "Q4_K_M",
    method: Annotated[
        Literal["gptq", "rtn"], Option(help="Fit the weights to text, or only round them.")
    ] = "gptq",
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Text to fit to, instead of the model's own.")
    ] = None,
    tokens: Annotated[int, Option(help="The most tokens to calibrate on.")] = 32768,
    seed: Annotated[int, Option("-s", "--seed", help="For the model's own text.")] = 0,
    awq: Annotated[bool, Option(help="Scale up the columns that matter most.")] = True,
    sdclip: Annotated[
        bool, Option("--sdclip", help="Clip rows at 12.85 standard deviations, or 20 for 8 bits.")
    ] = False,
    sdclip_k: Annotated[
        float | None, Option(metavar="K", help="Clip rows at K standard deviations.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Write a smaller GGUF file that stays close to the model."""
    with StageDisplay() as progress:
        prism.quantize(
            model,
            out,
            type,
            method=method,
            calibration=calibration,
            tokens=tokens,
            seed=seed,
            awq=awq,
            sdclip=sdclip if sdclip_k is None else sdclip_k,
            threads=thread_count(threads),
            progress=progress,
        )
    note(f"Wrote {out} ({size(out.stat().st_size)})")
