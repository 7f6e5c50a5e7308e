"""`prism models`"""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import prism
from prism.cli.output import AsJson, note, size, write_json, write_table


def models(
    remove: Annotated[
        list[str] | None, Option(metavar="NAME", help="Delete this model first. May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List or remove the models that were downloaded or converted."""
    for name in remove or ():
        prism.remove_model(name)
        note(f"Removed {name}")
    cached = prism.cached_models()
    if as_json:
        write_json([asdict(model) for model in cached])
    elif cached:
        write_table(((x.name, x.kind, size(x.size)) for x in cached), "Name", "Kind", ">Size")
    else:
        note("No models are cached.")
