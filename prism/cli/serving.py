"""What `prism serve` and `prism batch` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from prism.cli.loading import Loader
from prism.cli.prompts import Template
from prism.cli.sampling import Sampling, Shape


@dataclass
class Serving(Template):
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name in replies.")] = (
        None
    )

    def name(self, loader: Loader) -> str:
        """A file's folder is no client's business."""
        path = Path(loader.name)
        return self.alias or (path.absolute().name if path.exists() else loader.name)


def chosen(sampling: Sampling, shape: Shape) -> dict[str, Any]:
    """Only the options that the command line sets."""
    options, unset = shape.chat_options(sampling.options() | shape.options()), Sampling().options()
    return {name: value for name, value in options.items() if value != unset.get(name)}
