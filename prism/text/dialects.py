"""How each family of models marks its reasoning and its tool calls, as its template shows."""

import functools
from typing import NamedTuple

from prism.text.arguments import Json, Pairs
from prism.text.calls import CallFormat, Envelope, Named
from prism.text.notation import GEMMA_QUOTE


class Thought(NamedTuple):
    """The marks around reasoning, with the whitespace that a model is used to."""

    opening: str
    closing: str
    gap: str = ""
    """What lies between the closing mark and the answer."""


THINK = Thought("<think>\n", "</think>", "\n\n")
HERMES = CallFormat("<tool_call>\n", Envelope(), "\n</tool_call>", gap="\n")

# gpt-oss replies with several messages. Each has a header that names its channel or recipient.
ANALYSIS = Thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
FINAL = "<|channel|>final<|message|>"
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    Named("", " <|constrain|>json<|message|>", Json()),
    single=True,
)

# Llama 3 calls a tool by replying with nothing but JSON, perhaps after this token.
PYTHON_TAG = "<|python_tag|>"

_JSON_LIST = ("[", ", ", "]")
_XML = Pairs("<parameter=", ">\n", "\n</parameter>\n", end="</function>", quote="")
GEMMA = CallFormat(
    "<|tool_call>",
    Named("call:", "{", Pairs("", ":", separator=",", end="}", quote=GEMMA_QUOTE, sorts=True)),
    "<tool_call|>",
)
_LFM2 = CallFormat(
    "<|tool_call_start|>",
    Named("", "(", Pairs("", "=", separator=", ", end=")")),
    "<|tool_call_end|>",
    listed=_JSON_LIST,
)

# The first entry whose signs are all in a template's source is the one that it speaks.
_THOUGHTS = {
    ("<|channel|>", "analysis"): ANALYSIS,
    ("<|channel>thought",): Thought("<|channel>thought\n", "<channel|>"),
    ("[THINK]",): Thought("[THINK]", "[/THINK]"),
    ("<seed:think>",): Thought("<seed:think>", "</seed:think>"),
    ("</think>",): THINK,
    ("<think>",): THINK,
}
_CALLS = {
    ("<|channel|>", "analysis"): HARMONY,
    ("<tool_call>", "<parameter="): CallFormat(
        "<tool_call>\n", Named("<function=", ">\n", _XML), "\n</tool_call>", gap="\n"
    ),
    ("<|tool_call>",): GEMMA,
    ("<|tool_call_start|>",): _LFM2,
    ("List of tools: ",): _LFM2,
    ("[CALL_ID]",): CallFormat("[TOOL_CALLS]", Named("", "[ARGS]", Json(), id_mark="[CALL_ID]")),
    ("[TOOL_CALLS]", "[ARGS]"): CallFormat("[TOOL_CALLS]", Named("", "[ARGS]", Json())),
    ("[TOOL_CALLS]",): CallFormat("[TOOL_CALLS]", Envelope(), listed=_JSON_LIST),
    ("<|start_of_role|>", "<|tool_call|>"): CallFormat(
        "<|tool_call|>", Envelope(), listed=_JSON_LIST
    ),
    ("<|start_header_id|>", '"parameters": dictionary'): CallFormat(
        "", Envelope("parameters"), listed=("", "; ", ""), single=True
    ),
}


class Dialect(NamedTuple):
    thought: Thought | None
    """None if the template shows no sign of reasoning."""
    calls: CallFormat


@functools.lru_cache(maxsize=16)
def dialect_of(source: str) -> Dialect:
    def shown(signs: tuple[str, ...]) -> bool:
        return all(sign in source for sign in signs)

    thought = next((marks for signs, marks in _THOUGHTS.items() if shown(signs)), None)
    return Dialect(thought, next((form for signs, form in _CALLS.items() if shown(signs)), HERMES))
