"""One turn of a chat: its prompt, the grammar of its reply, and how to read that reply."""

import functools
from array import array
from collections.abc import Sequence

from prism.text.dialects import FINAL, HARMONY, PYTHON_TAG, THINK, Dialect
from prism.text.fragments import Reader
from prism.text.grammar import Grammar, Rules
from prism.text.readers import Outgoing, ScriptReader
from prism.text.scripts import Layout, Stage, read_channels, read_tagged
from prism.text.tokenizer import Tokenizer
from prism.text.tools import Toolbox

_BLANKS = [chr(code) for code in range(0x3001) if chr(code).isspace()]


class Turn:
    tokens: list[int]
    reply_start: int
    """How many tokens come before the reply's header. The next turn's prompt shares them."""
    grammar: Grammar | None
    """Of the whole reply: any reasoning, then the answer or the calls."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: list[int],
        reply_start: int,
        dialect: Dialect,
        stage: Stage,
        tools: Toolbox,
        answer: Grammar | None,
    ) -> None:
        self.tokens, self.reply_start, self.grammar = tokens, reply_start, None
        self._tokenizer = tokenizer
        if answer is None and not tools.required:
            # Some models reason although their templates show no sign of it.
            marks, padded = dialect.thought or THINK, stage is Stage.THOUGHT
            self._layout = Layout(stage, marks, dialect.calls, tools, False, padded)
            return
        answer = None if tools.required else answer
        thought = dialect.thought if stage in (Stage.FRESH, Stage.THINKING) else None
        # A model is used to a blank line after reasoning, and to SentencePiece's first space.
        padded = (
            bool(dialect.thought or tokenizer.adds_space)
            and dialect.calls is not HARMONY
            and stage is not Stage.ANSWERING
            and not (answer and answer.may_start_with(*_BLANKS))
        )
        self._layout = Layout(stage, thought, dialect.calls, tools, answer is not None, padded)
        self.grammar = _grammar(Rules(tokenizer), self._layout, answer)

    def reader(self, stops: Sequence[str]) -> Reader:
        layout = self._layout
        # Any control token that the declarations spell has to reach the script.
        marks = repr((layout.thought, layout.tools.callable and (layout.calls, PYTHON_TAG)))
        keeps_space = self.grammar is not None or layout.stage is Stage.ANSWERING
        decoder = self._tokenizer.decoder(continuation=keeps_space, marks=marks)
        script = read_channels if layout.calls is HARMONY else read_tagged
        outgoing = Outgoing(stops, layout.tools, salt=array("q", self.tokens).tobytes())
        return ScriptReader(decoder, functools.partial(script, layout), outgoing)


def _grammar(rules: Rules, layout: Layout, answer: Grammar | None) -> Grammar:
    options, subjects = [], []
    if answer:
        has_header = layout.calls is HARMONY and layout.stage is not Stage.ANSWERING
        options.append(f"{rules.text(FINAL if has_header else '')} @answer")
        subjects.append(answer.subject)
    if layout.tools.callable:
        options.append(layout.calls.grammar(rules, layout.tools))
        subjects.append("a tool's parameters")
    start = rules.rule(" | ".join(options))
    if layout.padded:
        start = rf"/[ \n]{{1,2}}/? {start}"
    if thought := layout.thought:
        reasoning = rules.until(thought.closing)
        if layout.stage is Stage.FRESH:
            reasoning = f"({rules.text(thought.opening.strip())} {reasoning})?"
        start = f"{reasoning} {start}"
    return Grammar(" or ".join(subjects), rules.lark(start), answer)
