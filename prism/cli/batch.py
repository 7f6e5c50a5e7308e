"""`prism batch`"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from prism.cli.loading import Context, Loader, Threads
from prism.cli.output import note
from prism.cli.progress import StageDisplay
from prism.cli.sampling import Sampling, Shape
from prism.cli.serving import Serving, chosen

# The options of loading that change answers, each with the value that it has when unset.
_DECISIVE = {"lora": None, "lora_scale": 1, "chat_template": None, "cache_bits": 16}


@dataclass
class Files(Loader):
    source: Annotated[str | None, Argument(metavar="IN.jsonl", help="A request a line.")] = None
    target: Annotated[str | None, Argument(metavar="OUT.jsonl", help="A result a line.")] = None

    def __post_init__(self) -> None:
        if self.model_option and not self.target:
            self.model, self.source, self.target = None, self.model, self.source
        super().__post_init__()
        if not (self.source and self.target):
            raise BadParameter("name a model, an input file and an output file")
        if "-" in (self.source, self.target):
            raise BadParameter("the input and output are files, so that a job can resume")
        self.paths = Path(self.source), Path(self.target)


def batch(
    *,
    files: Files,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster; 'local' starts one.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Ray workers, each with a model.  [default: one a node]")
    ] = None,
    threads: Threads = None,
    context: Context = 0,
    serving: Serving,
    sampling: Sampling,
    shape: Shape,
) -> None:
    """Answer a file of requests. Run it again to resume.

    Lines are in OpenAI's batch format, or just {"prompt": ...} or {"messages": ...}. Sampling
    options hold for the lines that leave them unset.
    """
    from prism.batch import Job, Recipe, run_here, run_on_ray
    from prism.protocol import Service

    if workers and not ray:
        raise BadParameter("it needs --ray", param_hint="'--workers'")
    name, template, defaults = serving.name(files), serving.template(), chosen(sampling, shape)
    model, keywords = _anchored(files.name), files.keywords(threads, context, template)
    keywords["lora"] = keywords["lora"] and _anchored(keywords["lora"])
    source, target = files.paths
    began = monotonic()
    with Job(source, target, _settings(model, keywords, defaults)) as job, StageDisplay() as show:
        progress = partial(show, f"Answering {source}")
        if job.tally.resumed:
            note(f"{target} already has {job.tally.resumed:,} lines")
        if ray and not job.is_complete:
            show("Starting Ray's workers", 0, 0)
            run_on_ray(job, Recipe(model, keywords, name, defaults), ray, workers, progress)
        elif not job.is_complete:
            with files.load(threads, context, template) as loaded:
                service = Service(loaded, name, defaults)
                progress(0, 0)
                run_here(job, service, progress)
    note(f"Wrote {job.tally.written:,} lines in {monotonic() - began:.1f} s")
    if job.tally.failed:
        note(f"warning: {job.tally.failed:,} of the lines in {target} are error records")


def _settings(model: str, keywords: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """What decides the answers. Outputs hold a digest of it, so an unset option is left out."""
    loading = {key: keywords[key] for key, unset in _DECISIVE.items() if keywords[key] != unset}
    sampling = {key: value for key, value in defaults.items() if key != "draft"}
    return {"model": os.path.normpath(model), **loading, **sampling}


def _anchored(name: str) -> str:
    """So that it means the same from any folder. A checkpoint's path may end in :TYPE."""
    return str(Path(name).absolute()) if Path(name.partition(":")[0]).exists() else name
