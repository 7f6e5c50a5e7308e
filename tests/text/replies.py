"""A small template for each dialect, and ways to write and read replies without a model."""

import json
from enum import StrEnum
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from prism.engine.constraints import Grammars
from prism.gguf import Metadata
from prism.text import ChatTemplate, Tokenizer
from tests.text.vocabulary import CHATML, CONTROL, USER_DEFINED, tiny_vocabulary, with_tokens

CONTROLS = (
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_call|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
)
WORDS = (
    "</parameter>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    '<|"|>',
)
BASE = with_tokens(tiny_vocabulary(), USER_DEFINED, *WORDS)
# As in gpt-oss, these two keep <|end|> from ending a reply.
MARKED = with_tokens(BASE, CONTROL, *CONTROLS, "<|return|>", "<|call|>")

SIGNS = {
    "hermes": "<think>",
    "xml": "<think> <tool_call> <parameter=",
    "llama": '<|start_header_id|> "parameters": dictionary',
    "nemo": "[TOOL_CALLS]",
    "ministral": "[TOOL_CALLS] [ARGS] [THINK]",
    "mistral-small": "[TOOL_CALLS] [ARGS] [CALL_ID]",
    "gemma": "<|tool_call> <|channel>thought",
    "lfm2": "<|tool_call_start|>",
    "granite": "<|start_of_role|> <|tool_call|>",
    "gpt-oss": "<|channel|> analysis",
}
SOURCES = {name: f"{{# {signs} #}}{{{{ tools }}}}{CHATML}" for name, signs in SIGNS.items()}
QUESTION = [{"role": "user", "content": "Hi"}]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Unit(StrEnum):
    C = "c"
    CM = "cm"


class Place(Strict):
    name: str
    near: list["Place"] = []


class Weather(Strict):
    note: str | None = None
    city: str
    days: Annotated[int, Field(ge=1, le=9)] = 1
    code: Annotated[str, Field(pattern="^[0-9]{2}$")] = "00"
    unit: Unit = Unit.C
    place: Place | None = None


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("get_weather", Weather.model_json_schema()), tool("get")]


class Reply(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: list = []  # noqa: RUF012


class Speaker:
    """A vocabulary, with all that a model would have beside its weights."""

    def __init__(self, metadata):
        self.metadata = Metadata(metadata)
        self.tokenizer = Tokenizer(self.metadata)
        self.width = len(self.tokenizer) + 5
        self.grammars = Grammars(self.tokenizer, self.width)
        # Random text seldom ends, unless it leans towards whatever closes something.
        pieces = self.tokenizer.pieces(self.width)
        self._leaning = np.array([3.0 * (x in b'"]}) ,' or len(x) > 4) for x in pieces], np.float32)

    def turn(self, source, messages=QUESTION, **options):
        return ChatTemplate(self.metadata, self.tokenizer, source).turn(messages, **options)

    def prompt(self, source, messages=QUESTION, **options):
        return self.tokenizer.decode(self.turn(source, messages, **options).tokens, special=True)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special=False, parse_special=True)

    def read(self, turn, text, stops=()):
        """The parts of `text`, which must be the same in whole tokens and byte by byte."""
        reply = read(turn, self.tokens(text), stops)
        assert read(turn, text.encode(), stops) == reply
        return reply

    def allows(self, grammar, text):
        constraint = self.grammars.start(grammar)
        for token in [*self.tokens(text), self.tokenizer.eos]:
            logits = np.zeros(self.width, np.float32)
            constraint.mask(logits)
            if logits[token] < 0:
                return False
            if token != self.tokenizer.eos:
                constraint.accept(token)
        return True

    def babble(self, grammar, seed):
        """Random tokens that the grammar allows, up to an end token."""
        constraint, random, tokens = self.grammars.start(grammar), np.random.default_rng(seed), []
        for _ in range(20_000):
            logits = self._leaning + random.gumbel(size=self.width).astype(np.float32)
            forced = constraint.forced()
            constraint.mask(logits)
            token = int(logits.argmax())
            assert logits[token] > -np.inf
            assert forced[:1] in ([], [token])
            if token in self.tokenizer.end_tokens:
                return tokens
            constraint.accept(token)
            tokens.append(token)
        raise AssertionError("the reply does not end")


def read(turn, tokens, stops=()):
    reader = turn.reader(stops)
    fragments = [*(reader.push(token) for token in tokens if not reader.stopped), reader.finish()]
    calls = [call for fragment in fragments for call in fragment.tool_calls]
    assert len({call.id for call in calls}) == len(calls)
    return Reply(
        "".join(fragment.text for fragment in fragments),
        "".join(fragment.reasoning for fragment in fragments),
        [(call.name, call.arguments) for call in calls],
    )


def calling(*calls, **fields):
    """An assistant's message with calls, and their results."""
    ids = [f"call{index:05}" for index in range(len(calls))]
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    made = [
        {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": i, "content": f"result of {i}"} for i in ids]
    return [{"role": "assistant", "content": "", "tool_calls": made, **fields}, *results]


SPEAKER = Speaker(MARKED)
