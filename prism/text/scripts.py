"""The two ways that a reply is divided into reasoning, text and tool calls."""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from prism.text.calls import Call, CallFormat
from prism.text.dialects import PYTHON_TAG, Thought
from prism.text.notation import Cursor, whole_value
from prism.text.readers import Incoming, Outgoing, Waiting
from prism.text.tools import Toolbox


class Stage(Enum):
    """Where a prompt leaves the reply."""

    FRESH = auto()
    THINKING = auto()
    THOUGHT = auto()
    ANSWERING = auto()


@dataclass(frozen=True)
class Layout:
    """What a reply may hold."""

    stage: Stage
    thought: Thought | None
    calls: CallFormat
    tools: Toolbox
    verbatim: bool
    """Whether the answer follows a grammar, so that nothing within it is a mark."""
    padded: bool
    """Whether whitespace before the answer is no part of it."""


def read_tagged(layout: Layout, text: Incoming, out: Outgoing) -> Waiting[None]:
    """Reasoning between two marks, and then text with calls in it."""
    thought, blank = layout.thought, ""
    thinks = layout.stage is Stage.THINKING
    if thought and not thinks and layout.stage is not Stage.ANSWERING:
        blank = "" if layout.verbatim else (yield from text.blank())
        thinks = yield from text.skip(thought.opening.strip())
    if thought and thinks:
        yield from text.pour(out.reason, thought.closing)
        blank = ""
    if layout.padded or (thinks and not layout.verbatim):
        yield from text.blank()
    else:
        out.say(blank)

    if layout.tools.callable:
        marked = layout.calls.opening and not layout.verbatim
        yield from (_read_marked_calls if marked else _read_calls_or_text)(layout, text, out)
    yield from text.pour(out.say)


def _read_marked_calls(layout: Layout, text: Incoming, out: Outgoing) -> Waiting[None]:
    form, schemas = layout.calls, layout.tools.callable
    opening, closing = form.opening.strip(), form.closing.strip()
    while (yield from text.pour(out.say, opening)):
        body, closed = yield from text.take(closing)
        group = opening + body + (closing if closed else "")
        parts = list(form.scan(group, schemas))
        if parts[-1] and closed:
            # The closing mark may be part of an argument, which only the rest can tell.
            rest, _ = yield from text.take()
            parts = list(form.scan(group + rest, schemas))
        out.add(parts)


def _read_calls_or_text(layout: Layout, text: Incoming, out: Outgoing) -> Waiting[None]:
    """For a reply that is either all calls or all text."""
    form, schemas = layout.calls, layout.tools.callable
    out.say((yield from text.blank()))
    if not form.opening:
        yield from text.skip(PYTHON_TAG)
    if (yield from text.starts(form.opening.strip() or "{")):
        reply, _ = yield from text.take()
        cursor = Cursor(reply)
        calls: list[Call] = []
        with suppress(ValueError):
            while cursor.skip(form.opening) and (form.opening or not calls):
                calls += form.read(cursor, schemas)
                done = cursor.at
        out.add([*calls, reply[done:]] if calls else [reply])


def read_channels(layout: Layout, text: Incoming, out: Outgoing) -> Waiting[None]:
    """gpt-oss's messages: a header, <|message|>, a body and <|end|>."""
    header = {Stage.THINKING: "analysis", Stage.ANSWERING: "final"}.get(layout.stage)
    while text.text or not text.ended:
        if header is None:
            header, is_whole = yield from text.take("<|message|>")
            if not is_whole:
                out.say(header if "to=" in header or "<|" not in header else "")
                return
        if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            body, _ = yield from text.take("<|end|>")
            out.add([_call(recipient[1], body, layout.tools) or f"{header}<|message|>{body}"])
        elif "analysis" in header:
            yield from text.pour(out.reason, "<|end|>")
        else:
            yield from text.pour(out.say, "" if layout.verbatim else "<|end|>")
        header = None


def _call(name: str, body: str, tools: Toolbox) -> Call | None:
    with suppress(ValueError):
        if name in tools.callable and isinstance(arguments := whole_value(body), dict):
            return Call(name, arguments)
    return None
