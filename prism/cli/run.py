"""`prism run`"""

from typing import Annotated

from typer import BadParameter, Option

import prism
from prism.cli.loading import Context, Loader, Threads
from prism.cli.prompts import Framing, Prompt
from prism.cli.reply import Reply
from prism.cli.sampling import Sampling, Shape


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
    shape: Shape,
) -> None:
    """Answer one prompt and exit.

    It goes through the model's chat template, if there is one.
    """
    opening, template = framing.opening(), framing.template()
    options = sampling.options() | shape.options()
    needs_chat = opening or template or shape.reasoning != "auto"
    if raw and needs_chat:
        reason = "it takes no system prompt, chat template or --reasoning"
        raise BadParameter(reason, param_hint="'--raw'")
    if not (text := prompt.read()):
        raise prism.RequestError("the prompt is empty")
    with loader.load(threads, context, template) as model:
        if needs_chat or (model.has_chat_template and not raw):
            messages = [*opening, {"role": "user", "content": text}]
            pieces = model.chat(messages, stream=True, **shape.chat_options(options))
        else:
            pieces = model.stream(text, **options)
        Reply(pieces, model.context).show()
