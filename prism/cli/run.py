"""`prism run`"""

from typing import Annotated

from typer import BadParameter, Option

import prism
from prism.cli.loading import Context, Loader, Threads
from prism.cli.prompts import Framing, Prompt
from prism.cli.reply import Reply
from prism.cli.sampling import Sampling


def run(
    *,
    loader: Loader,
    prompt: Prompt,
    raw: Annotated[
        bool, Option("--raw", "-no-cnv", help="Continue the text, with no chat template.")
    ] = False,
    framing: Framing,
    threads: Threads = None,
    context: Context = 0,
    sampling: Sampling,
) -> None:
    """Answer one prompt and exit.

    It goes through the model's chat template, if there is one.
    """
    opening, template, options = framing.opening(), framing.template(), sampling.options()
    if raw and (opening or template):
        raise BadParameter("it takes no system prompt or chat template", param_hint="'--raw'")
    if not (text := prompt.read()):
        raise prism.RequestError("the prompt is empty")
    with loader.load(threads, context, template) as model:
        if opening or (model.has_chat_template and not raw):
            messages = [*opening, {"role": "user", "content": text}]
            pieces = model.chat(messages, stream=True, **options)
        else:
            pieces = model.stream(text, **options)
        Reply(pieces, model.context).show()
