"""Turn a conversation into a prompt, through the model's chat template."""

import functools
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from prism.errors import ModelError, PrismWarning, RequestError
from prism.gguf import Metadata
from prism.text.adapting import SWITCHES, Adapter
from prism.text.dialects import ANALYSIS, Dialect, Thought, dialect_of
from prism.text.grammar import Grammar
from prism.text.messages import Message, map_text, normalize
from prism.text.scripts import Stage
from prism.text.tokenizer import Tokenizer
from prism.text.tools import toolbox
from prism.text.turn import Turn

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_OVERRIDE = "give another template with chat_template= or --chat-template-file"
_EFFORTS = ("low", "medium", "high")
# Escaping reaches every string of a conversation, and must leave these whole.
_FIELDS = (
    "messages role system user assistant reasoning_content tools tool_calls tool_call_id type "
    "function name description parameters arguments add_generation_prompt"
)

# Follows a reply that is to be continued, to show where the template starts to close it.
_REPLY_END = str(int.from_bytes(os.urandom(12)))

Tools = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """A file's chat template, or `source` in its place. It is compiled when first used."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        if not isinstance(source, str | None):
            raise RequestError(f"a chat template is Jinja text, not {type(source).__name__}")
        if source is not None and not source.strip():
            raise RequestError("the chat template is empty")
        self._tokenizer = tokenizer
        # Converters keep the BOM of a template's file.
        self._source, self._tool_source = (
            (source or metadata.text(f"tokenizer.chat_template{name}", "")).removeprefix("\ufeff")
            for name in ("", ".tool_use")
        )
        self.present = bool(self._source)
        self._adapters = {
            source: Adapter(source, functools.partial(_run, tokenizer, source))
            for source in (self._source or _CHATML, self._tool_source)
        }

    def turn(
        self,
        messages: Sequence[Message],
        *,
        room: int | None = None,
        answer: Grammar | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning: bool | str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Turn:
        """Ask for a reply, or continue a last message from the assistant.

        Only the template's own text gives control tokens. A variable `add_generation_prompt`
        turns continuing off.
        """
        offered = toolbox(tools, tool_choice, parallel_tool_calls)
        source = self._choose_source(has_tools=bool(offered.declared))
        adapter, thought = self._adapters[source], dialect_of(source).thought
        # An answer that could be taken for reasoning comes after some, or there is none.
        opening = thought.opening.strip() if thought and thought is not ANALYSIS else None
        is_ambiguous = opening and answer and answer.may_start_with(opening)
        if is_ambiguous and reasoning is None:
            reasoning = False
        variables = _reasoning_variables(reasoning) | _checked(variables)
        context = self._context(source, messages, offered.declared, variables)

        last = context["messages"][-1]
        continues = last["role"] == "assistant" and "add_generation_prompt" not in context
        prompt, shared = self._prompt(source, context, continues)
        stage = Stage.ANSWERING if continues else Stage.FRESH
        if thought:
            stage = _stage(prompt, shared, thought, continues)
            must_skip = reasoning is False and not adapter.switches_reasoning
            if stage is Stage.FRESH and (is_ambiguous or must_skip):
                prompt, stage = prompt + thought.opening, Stage.THINKING
            if stage is Stage.THINKING and reasoning is False:
                prompt, stage = prompt + thought.closing + thought.gap, Stage.THOUGHT

        if room is not None:
            self._tokenizer.require_room(prompt, room)
        tokens = self._encode(prompt)
        header = self._tokenizer.encode(prompt[shared:], add_special=False, parse_special=True)
        start = max(len(tokens) - len(header), 0)
        if tokens[start:] != header:  # A token lies across the header's start.
            start = max(start - 1, 0)
        dialect = Dialect(thought, adapter.calls(offered))
        return Turn(self._tokenizer, tokens, start, dialect, stage, offered, answer)

    def _context(
        self, source: str, messages: object, tools: Tools, variables: Mapping[str, Any]
    ) -> dict[str, Any]:
        if self._tokenizer.escape(_FIELDS) != _FIELDS:
            raise ModelError("the vocabulary is damaged: it has plain words as control tokens")
        try:
            given = {"messages": normalize(messages, source), "tools": tools or None, **variables}
            context: dict[str, Any] = map_text(self._tokenizer.escape, given)
        except RecursionError:
            raise RequestError("the conversation's data is nested too deeply") from None
        return context

    def _prompt(self, source: str, context: dict[str, Any], continues: bool) -> tuple[str, int]:
        """The escaped prompt, and how many of its characters come before the reply's header."""
        if continues:
            if "tool_calls" in (last := context["messages"][-1]):
                raise RequestError(
                    "the last message calls tools: add their results as 'tool' messages"
                )
            last["content"] += _REPLY_END
        context = self._adapters[source].adapt(context)
        render = functools.partial(_run, self._tokenizer, source)
        prompt = render({"add_generation_prompt": not continues, **context})
        if continues:
            if _REPLY_END not in prompt:
                raise RequestError(
                    "the chat template drops the last message, so it cannot be continued"
                )
            prompt = prompt.rpartition(_REPLY_END)[0].replace(_REPLY_END, "")
            context["messages"] = context["messages"][:-1]
        try:
            history = render(context | {"add_generation_prompt": False})
        except RequestError:  # Nothing may be left of the conversation.
            history = ""
        if prompt.startswith(history):
            return prompt, len(history)
        # Some templates put an end token in the header's place, and the two may start alike.
        common = os.path.commonprefix([prompt, history])  # noqa: RUF071
        return prompt, len(re.sub(r"<[^\s<>]*+\Z", "", common))

    def _encode(self, prompt: str) -> list[int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(prompt, add_special=False, parse_special=True)
        has_bos = prompt.lstrip().startswith(_spelling(tokenizer, tokenizer.bos))
        if tokenizer.adds_bos and tokenizer.bos is not None and not has_bos:
            tokens.insert(0, tokenizer.bos)
        return tokens

    def _choose_source(self, has_tools: bool) -> str:
        if has_tools and self._tool_source:
            return self._tool_source
        if not self.present:
            message = f"the model has no chat template, so ChatML is used: {_OVERRIDE}"
            warnings.warn(message, PrismWarning, stacklevel=1)
        return self._source or _CHATML


def _run(tokenizer: Tokenizer, source: str, context: dict[str, Any]) -> str:
    from prism.text import sandbox  # Jinja is slow to import, and completion never needs it.

    given: dict[str, object] = {
        "bos_token": _spelling(tokenizer, tokenizer.bos),
        "eos_token": _spelling(tokenizer, tokenizer.eos),
    }
    if "functools[" in source:  # FireFunction takes two more for granted.
        given["functions"] = json.dumps(context["tools"] or [], ensure_ascii=False, indent=2)
        given["datetime"] = datetime.now().strftime("%b %d %Y")
    try:
        return sandbox.render(source, given | context)
    except ModelError as error:
        raise ModelError(f"{error} ({_OVERRIDE})") from None


def _spelling(tokenizer: Tokenizer, token: int | None) -> str:
    return "" if token is None else tokenizer.decode([token], special=True)


def _reasoning_variables(reasoning: object) -> dict[str, Any]:
    if reasoning is None:
        return {}
    if isinstance(reasoning, bool):
        return dict.fromkeys(SWITCHES, reasoning)
    if isinstance(reasoning, str) and reasoning in _EFFORTS:
        return _reasoning_variables(True) | {"reasoning_effort": reasoning}
    efforts = ", ".join(map(repr, _EFFORTS))
    raise RequestError(f"reasoning must be True, False or one of {efforts}, not {reasoning!r:.40}")


def _checked(variables: object) -> dict[str, Any]:
    variables = {} if variables is None else variables
    if not (isinstance(variables, Mapping) and all(isinstance(name, str) for name in variables)):
        raise RequestError(f"variables must map names to values, not be {variables!r:.40}")
    if taken := variables.keys() & {"messages", "tools"}:
        raise RequestError(f"{min(taken)} is an option of its own, not one of the variables")
    return dict(variables)


def _stage(prompt: str, shared: int, thought: Thought, continues: bool) -> Stage:
    """Where the end of a prompt lies. The user's text comes before `shared`, and has no say."""
    opening, header = thought.opening.strip(), prompt[shared:]
    if header.rfind(opening) > header.rfind(thought.closing) or prompt.rstrip().endswith(opening):
        return Stage.THINKING
    if continues:
        return Stage.ANSWERING
    return Stage.THOUGHT if thought.closing in header else Stage.FRESH
