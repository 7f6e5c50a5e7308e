"""Reshape a conversation, so that a template drops nothing and takes it as its model expects.

What a template can show is found by trying it. What it cannot show goes into messages as text.
"""

import functools
import itertools
import json
import warnings
from collections.abc import Callable
from typing import Any

from prism.errors import PrismWarning, RequestError
from prism.text.calls import Call, CallFormat
from prism.text.dialects import HARMONY, HERMES, dialect_of

Fields = dict[str, Any]
Messages = list[Fields]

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

    def calls(self, has_tools: bool) -> CallFormat:
        """The format that the model is asked to call tools in."""
        own = dialect_of(self._source).calls
        return HERMES if has_tools and own is not HARMONY and not self._shows_tools else own

    def adapt(self, context: Fields) -> Fields:
        """The template's variables, given the caller's in an escaped copy that may be changed."""
        messages, tools = context["messages"], context["tools"]
        form = self.calls(bool(tools))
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

    def _with_calls(self, messages: Messages, form: CallFormat, explains: bool) -> Messages:
        if form.single:
            messages = _one_call_each(messages)
        encode = None if explains else self._argument_encoder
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
        if not reasoning:
            if "missing a thinking field" in source:
                message.setdefault("reasoning_content", "")
        elif "[THINK]" in source:
            thinking = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thinking, {"type": "text", "text": message["content"]}]
        elif form is HARMONY and "tool_calls" in message and message["content"]:
            message["content"] = f"{reasoning}\n\n{message['content']}"  # It takes only one.
        elif "reasoning_content" not in source:
            message.setdefault("thinking", reasoning)

    @functools.cached_property
    def _shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _SIGN}, _USER])

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._shows([_USER], _SIGN)

    @functools.cached_property
    def _shows_results(self) -> bool:
        reply = {"role": "assistant", "content": "a"}
        return self._shows([_USER, reply, {"role": "tool", "content": _SIGN}])

    @functools.cached_property
    def _argument_encoder(self) -> Callable[[Fields], object] | None:
        """What the template wants a call's arguments as, if it shows calls at all."""
        encoders: list[Callable[[Fields], object]] = [dict, _dump]
        for encode in encoders:
            function = {"name": "f", "arguments": encode({"a": _SIGN})}
            call = {"id": "123456789", "type": "function", "function": function}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            self._place_reasoning(reply, HERMES)
            result = {"role": "tool", "content": "a", "tool_call_id": call["id"]}
            if self._shows([_USER, reply, result], "f"):
                return encode
        return None

    def _shows(self, messages: Messages, tool: str | None = None) -> bool:
        fields = {"a": {"type": "string", "description": "a"}}
        parameters = {"type": "object", "properties": fields, "required": ["a"]}
        function = {"name": tool, "description": "a", "parameters": parameters}
        tools = [{"type": "function", "function": function}] if tool else None
        try:
            context = {"messages": messages, "tools": tools, "add_generation_prompt": True}
            return _SIGN in self._render(context)
        except RequestError:
            return False


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_instructions(messages: Messages, tools: Messages, form: CallFormat) -> Messages:
    text = _INSTRUCTIONS.format(
        tools="\n".join(_dump(tool.get("function", tool)) for tool in tools),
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
