"""Turn a conversation into a prompt, through the model's chat template."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from prism.errors import ModelError, PrismWarning, RequestError
from prism.gguf import Metadata
from prism.text.messages import Message, map_text, normalize, objects
from prism.text.special import unescape
from prism.text.tokenizer import Tokenizer

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_OVERRIDE = "give another template with chat_template= or --chat-template-file"

# Follows a reply that is to be continued, to show where the template starts to close it.
_REPLY_END = str(int.from_bytes(os.urandom(12)))

Tools = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """A file's chat template, or `source` in its place. It is compiled when first used."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        if not isinstance(source, str | None):
            raise RequestError(f"a chat template is Jinja text, not {type(source).__name__}")
        self._tokenizer = tokenizer
        self._source = source or metadata.text("tokenizer.chat_template", "")
        self._tool_source = source or metadata.text("tokenizer.chat_template.tool_use", "")
        self.present = bool(self._source)

    def encode(
        self, messages: Sequence[Message], tools: Tools | None = None, **variables: Any
    ) -> list[int]:
        """The tokens of `render`'s prompt. Only the template's own text gives control tokens."""
        tokenizer = self._tokenizer
        prompt = self._render_escaped(messages, tools, variables)
        tokens = tokenizer.encode(prompt, add_special=False, parse_special=True)
        has_bos = prompt.lstrip().startswith(self._spelling(tokenizer.bos))
        if tokenizer.adds_bos and tokenizer.bos is not None and not has_bos:
            tokens.insert(0, tokenizer.bos)
        return tokens

    def render(
        self, messages: Sequence[Message], tools: Tools | None = None, **variables: Any
    ) -> str:
        """The prompt that asks for a reply, or continues a last message from the assistant.

        `variables` reach the template. Giving `add_generation_prompt` turns continuing off.
        """
        return unescape(self._render_escaped(messages, tools, variables))

    def _render_escaped(self, messages: object, tools: object, variables: dict[str, Any]) -> str:
        tools = None if tools is None else objects(tools, "tools") or None
        source = self._choose_source(has_tools=tools is not None)
        try:
            given = {"messages": normalize(messages, source), "tools": tools, **variables}
            context = map_text(self._tokenizer.escape, given)
        except RecursionError:
            raise RequestError("the conversation's data is nested too deeply") from None

        last = context["messages"][-1]
        if last["role"] != "assistant" or "add_generation_prompt" in context:
            return self._run(source, {"add_generation_prompt": True, **context})

        if "tool_calls" in last:
            raise RequestError("the last message calls tools: add their results as 'tool' messages")
        last["content"] += _REPLY_END
        closed = self._run(source, {"add_generation_prompt": False, **context})
        if _REPLY_END not in closed:
            raise RequestError(
                "the chat template drops the last message, so it cannot be continued"
            )
        return closed.rpartition(_REPLY_END)[0].replace(_REPLY_END, "")

    def _choose_source(self, has_tools: bool) -> str:
        if has_tools and self._tool_source:
            return self._tool_source
        if not self.present:
            message = f"the model has no chat template, so ChatML is used: {_OVERRIDE}"
            warnings.warn(message, PrismWarning, stacklevel=1)
        return self._source or _CHATML

    def _run(self, source: str, context: dict[str, Any]) -> str:
        from prism.text import sandbox  # Jinja is slow to import, and completion never needs it.

        bos, eos = self._spelling(self._tokenizer.bos), self._spelling(self._tokenizer.eos)
        try:
            return sandbox.render(source, {"bos_token": bos, "eos_token": eos, **context})
        except ModelError as error:
            raise ModelError(f"{error} ({_OVERRIDE})") from None

    def _spelling(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.decode([token], special=True)
