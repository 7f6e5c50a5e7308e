"""`prism embed`"""

from typing import Annotated, cast

from typer import Option

import prism
from prism.cli.loading import Context, Loader, Threads
from prism.cli.output import write_json
from prism.cli.prompts import Prompt


def embed(
    loader: Loader,
    prompt: Prompt,
    pooling: Annotated[
        str | None, Option(help="mean, cls, last, or none for each token.  [default: the model's]")
    ] = None,
    normalize: Annotated[bool, Option(help="Scale each embedding to unit length.")] = True,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a text that is too long, rather than refuse it.")
    ] = False,
    threads: Threads = None,
    context: Context = 0,
    as_json: Annotated[bool, Option("--json", help="The output is JSON in any case.")] = True,
) -> None:
    """Print the embedding of each line of text, as JSON."""
    texts = [line for line in prompt.read().split("\n") if line.strip()]
    if not texts:
        raise prism.RequestError("there is no text to embed")
    kind = cast("prism.Pooling | None", pooling)
    with loader.load(threads, context) as model:
        write_json(model.embed(texts, pooling=kind, normalize=normalize, truncate=truncate))
