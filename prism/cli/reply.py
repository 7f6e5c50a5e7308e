"""Prints a reply as it is generated, and then how long it took."""

from collections.abc import Generator
from contextlib import closing
from time import perf_counter

from typer import secho

import prism
from prism.cli.output import note, printable, write


class Reply:
    """The answer goes to stdout, and reasoning to stderr. Both are kept, even after Ctrl-C."""

    def __init__(self, pieces: "Generator[prism.Piece, None, None]", context: int) -> None:
        self._pieces, self._context = pieces, context
        self.text = self._reasoning = ""
        self._is_reasoning = False

    @property
    def message(self) -> dict[str, str]:
        reasoning = {"reasoning_content": self._reasoning} if self._reasoning else {}
        return {"role": "assistant", "content": self.text, **reasoning}

    def show(self) -> None:
        times = [perf_counter()]
        try:
            with closing(self._pieces):
                for piece in self._pieces:
                    times.append(perf_counter())
                    self._add(piece)
        except KeyboardInterrupt:
            self._end_line()
            raise
        self._end_line()
        usage = piece.usage
        assert usage
        is_full = usage.prompt_tokens + usage.completion_tokens >= self._context
        if is_full and piece.finish_reason == "length":
            note(f"warning: the reply was cut off by the context of {self._context} tokens (-c)")
        note(_timings(usage, times))

    def _add(self, piece: "prism.Piece") -> None:
        if piece.reasoning:
            self._reasoning += piece.reasoning
            self._is_reasoning = True
            _murmur(piece.reasoning)
        if piece.text:
            self.text += piece.text
            self._end_reasoning()
            write(piece.text)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _murmur("\n\n")

    def _end_line(self) -> None:
        self._end_reasoning()
        write("\n")


def _murmur(text: str) -> None:
    secho(printable(text.replace("\r", "")), nl=False, err=True, dim=True)


def _timings(usage: "prism.Usage", times: list[float]) -> str:
    """The first token comes with the prompt's last step, so the reply's speed leaves it out."""
    start, first, last = times[0], times[1], times[-1]
    prompt = f"prompt: {usage.prompt_tokens} tokens"
    reply = f"reply: {usage.completion_tokens} tokens"
    if usage.cached_tokens:
        prompt += f" ({usage.cached_tokens} cached)"
    if usage.completion_tokens > 0:
        prompt += f", {(usage.prompt_tokens - usage.cached_tokens) / (first - start):.1f}/s"
    if usage.completion_tokens > 1:
        reply += f", {(usage.completion_tokens - 1) / (last - first):.1f}/s"
    return f"[{prompt}; {reply}]"
