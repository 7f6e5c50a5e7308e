"""Reshape a conversation, so that a template drops nothing and takes it as its model expects.

What a template can show is found by trying it. What it cannot show goes into messages as text.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from prism.errors import PrismWarning, RequestError
from prism.text.calls import Call, CallFormat
from prism.text.dialects import GEMMA, HARMONY, HERMES, dialect_of
from prism.text.notation import dump
from prism.text.tools import Toolbox

Fields = dict[str, Any]
Messages = list[Fields]
Encoder = Callable[[Fields], object]

SWITCHES = ("enable_thinking", "thinking")
"""The variables that turn reasoning on and off."""

_SIGN = "zq7probe"
_USER = {"role": "user", "content": "a"}
_LANGUAGES = ("source_lang_code", "target_lang_code")
_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, reply in this form, and wait for the result:
{example}"""


class Adapter:
    """For one template. `render` takes its variables, and gives its output."""

    def __init__(self, source: str, render: Callable[[Fields], str]) -> None:
        self._source, self._render = source, render

    def calls(self, tools: Toolbox) -> CallFormat:
        """The format that the model's calls are read in."""
        form = self._format(bool(tools.declared))
        if tools.callable and not tools.required and self._shows_tools and self._is_foreign:
            warnings.warn(
                "prism cannot read this template's tool calls, so they come back as text: "
                "tool_choice='required' or a tool's name works with any template",
                PrismWarning,
                stacklevel=1,
            )
        return form

    @functools.cached_property
    def switches_reasoning(self) -> bool:
        on, off = (self._try([_USER], **dict.fromkeys(SWITCHES, x)) for x in (True, False))
        return on != off

    def adapt(self, context: Fields) -> Fields:
        """The template's variables, given the caller's in an escaped copy that may be changed."""
        messages, tools = context["messages"], context["tools"]
        form = self._format(bool(tools))
        explains = bool(tools) and not self._shows_tools
        if explains:
            messages, tools = _with_instructions(messages, tools, form), None
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._with_calls(messages, form, explains)
        if [m["role"] for m in messages[:2]] == ["system", "user"] and not self._shows_system:
            system, user, *rest = messages
            messages = [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]
        for message in messages:
            if message["role"] == "assistant":
                self._place_reasoning(message, form)
            elif _LANGUAGES[0] in self._source:
                message["content"] = [_translation(message, context)]
        return context | {"messages": messages, "tools": tools}

    def _format(self, has_tools: bool) -> CallFormat:
        own = dialect_of(self._source).calls
        return HERMES if has_tools and own is not HARMONY and not self._shows_tools else own

    def _with_calls(self, messages: Messages, form: CallFormat, explains: bool) -> Messages:
        encode = None if explains else self._argument_encoder
        if encode and not self._shows_two_calls:
            messages = _one_call_each(messages)
        for message in messages:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            if encode:
                for function in functions:
                    function["arguments"] = encode(function["arguments"])
            elif message.pop("tool_calls", None):
                text = form.write([Call(x["name"], x["arguments"]) for x in functions])
                message["content"] = "\n".join(filter(None, (message["content"], text)))
        return messages if encode or (self._shows_results and not explains) else _retold(messages)

    def _place_reasoning(self, message: Fields, form: CallFormat) -> None:
        """Templates look for earlier reasoning in different places."""
        source, reasoning = self._source, message.get("reasoning_content")
        if form in (HARMONY, GEMMA) and "tool_calls" in message and message["content"]:
            # These have room for reasoning before a call, and for nothing else.
            reasoning = "\n\n".join(map(str, filter(None, (reasoning, message["content"]))))
            message |= {"reasoning_content": reasoning, "content": ""}
        if not reasoning:
            if "missing a thinking field" in source:
                message.setdefault("reasoning_content", "")
        elif "[THINK]" in source:
            thinking = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thinking, {"type": "text", "text": message["content"]}]
        elif "reasoning_content" not in source:
            message.setdefault("thinking", reasoning)

    @functools.cached_property
    def _shows_system(self) -> bool:
        return _SIGN in self._try([{"role": "system", "content": _SIGN}, _USER])

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return _SIGN in self._try([_USER], tools=_tools(_SIGN))

    @functools.cached_property
    def _shows_results(self) -> bool:
        reply = {"role": "assistant", "content": "a"}
        return _SIGN in self._try([_USER, reply, {"role": "tool", "content": _SIGN}])

    @functools.cached_property
    def _argument_encoder(self) -> Encoder | None:
        """What the template wants a call's arguments as, if it shows calls at all."""
        encoders: list[Encoder] = [dict, dump]
        return next((x for x in encoders if _SIGN in self._try_calls(x, _SIGN)), None)

    @functools.cached_property
    def _shows_two_calls(self) -> bool:
        return _SIGN in self._try_calls(self._argument_encoder or dict, "a", _SIGN)

    @functools.cached_property
    def _is_foreign(self) -> bool:
        """Whether the template writes calls in a format that none of the dialects has."""
        if dialect_of(self._source).calls is not HERMES or not self._argument_encoder:
            return False
        text = self._try_calls(self._argument_encoder, _SIGN)
        return Call("f", {"a": _SIGN}) not in HERMES.scan(text, {"f": {}})

    def _try_calls(self, encode: Encoder, *values: str) -> str:
        functions = {
            f"{i:09}": {"name": "f", "arguments": encode({"a": x})} for i, x in enumerate(values)
        }
        calls = [{"id": key, "type": "function", "function": x} for key, x in functions.items()]
        reply = {"role": "assistant", "content": "a", "tool_calls": calls}
        self._place_reasoning(reply, HERMES)
        results = [{"role": "tool", "content": "a", "tool_call_id": key} for key in functions]
        return self._try([_USER, reply, *results], tools=_tools("f"))

    def _try(self, messages: Messages, **variables: object) -> str:
        context = {"messages": messages, "tools": None, "add_generation_prompt": True}
        try:
            return self._render(context | variables)
        except RequestError:
            return ""


def _tools(name: str) -> Messages:
    fields = {"a": {"type": "string", "description": "a"}}
    parameters = {"type": "object", "properties": fields, "required": ["a"]}
    function = {"name": name, "description": "a", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _with_instructions(messages: Messages, tools: Messages, form: CallFormat) -> Messages:
    text = _INSTRUCTIONS.format(
        tools="\n".join(dump(tool["function"]) for tool in tools),
        example=form.write([Call("tool_name", {"argument_name": "value"})]),
    )
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]


def _retold(messages: Messages) -> Messages:
    """Each run of tool results becomes one message from the user."""
    retold: Messages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            retold.append({"role": "user", "content": "\n".join(texts)})
        else:
            retold += run
    return retold


def _one_call_each(messages: Messages) -> Messages:
    """Calls that were made together become turns of their own, each before its result."""
    split: Messages = []
    waiting: Messages = []
    for message in messages:
        if waiting and split[-1]["role"] == message["role"] == "tool":
            split.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        if "tool_calls" in message:
            first, *waiting = message["tool_calls"]
            message["tool_calls"] = [first]
        split.append(message)
    return split


def _translation(message: Fields, variables: Fields) -> Fields:
    """TranslateGemma takes a text together with its two languages."""
    if not all(key in variables for key in _LANGUAGES):
        advice = f"English is assumed: set the template's variables {' and '.join(_LANGUAGES)}"
        warnings.warn(advice, PrismWarning, stacklevel=1)
    codes = {key: variables.get(key, "en") for key in _LANGUAGES}
    return {"type": "text", "text": message["content"], **codes}
