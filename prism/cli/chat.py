"""`prism chat`"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import prism
from prism.cli.loading import Context, Loader, Threads
from prism.cli.output import note
from prism.cli.prompts import Framing
from prism.cli.reply import Reply
from prism.cli.sampling import Sampling, Shape

REPLY_SHARE = 0.25
"""How much of the context is kept free for a reply, unless -n asks for less."""


def chat(
    *,
    loader: Loader,
    framing: Framing,
    threads: Threads = None,
    context: Context = 0,
    sampling: Sampling,
    shape: Shape,
) -> None:
    """Hold a conversation. From a pipe, each line is a message."""
    options, is_interactive = sampling.options() | shape.options(), sys.stdin.isatty()
    with loader.load(threads, context, framing.template()) as model:
        model.stream([0], **options).close()  # Refuses a bad option before anything is typed.
        conversation = Conversation(model, framing.opening(), shape.chat_options(options))
        for line in _typed_lines() if is_interactive else sys.stdin:
            match line.strip():
                case "":
                    continue
                case "/exit":
                    break
                case "/clear":
                    conversation.history.clear()
                    note("The conversation is cleared.")
                case _:
                    try:
                        conversation.answer(line.removesuffix("\n"))
                    except prism.RequestError as error:
                        if not is_interactive:
                            raise
                        note(f"error: {error}")


class Conversation:
    def __init__(
        self, model: "prism.Model", opening: list[dict[str, str]], options: "prism.ChatOptions"
    ) -> None:
        self._model, self._opening, self._options = model, opening, options
        self.history: list[dict[str, str]] = []
        """Whole turns: a user's message and its reply, in alternation."""
        reserve, limit = max(int(model.context * REPLY_SHARE), 1), options.get("max_tokens") or -1
        self._longest_prompt = model.context - (limit if 0 < limit < reserve else reserve)

    def answer(self, text: str) -> None:
        """A message that is refused, or stopped before any reply, is not added to the history."""
        with suppress(KeyboardInterrupt):
            kept = self._fit([*self.history, {"role": "user", "content": text}])
            pieces = self._model.chat(self._opening + kept, stream=True, **self._options)
            if dropped := (len(self.history) + 1 - len(kept)) // 2:
                turns = "turn was" if dropped == 1 else f"{dropped} turns were"
                note(f"The context is full, so the oldest {turns} dropped.")
            reply = Reply(pieces, self._model.context)
            try:
                reply.show()
            finally:
                if reply.text:
                    self.history = [*kept, reply.message]

    def _fit(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        count = partial(self._model.count_tokens, **self._options)
        while len(messages) > 1 and count(self._opening + messages) > self._longest_prompt:
            messages = messages[2:]
        return messages


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    note("/clear starts over, Ctrl-C stops a reply, Ctrl-D exits.")
    session = PromptSession[str]("\n> ", output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()
