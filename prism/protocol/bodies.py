"""What a request may hold. Whatever the model checks itself passes through unchecked."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator
from pydantic_core import from_json

import prism

Json = dict[str, Any]

MAX_BYTES = 8 << 20
MAX_INPUTS = 2048
MAX_STOPS = 64
TOO_LARGE = f"a request may have at most {MAX_BYTES >> 20} MiB"
REFUSALS = prism.RequestError, prism.ModelError
"""The errors that concern one request, and leave the model able to serve others."""

# The fields that mean the same in a body and in `prism.Options`.
_SHARED = (
    "temperature top_k top_p min_p repeat_penalty repeat_last_n presence_penalty "
    "frequency_penalty stop ignore_eos regex grammar draft cache"
)
_EFFORTS = {"none": False, "minimal": "low", "xhigh": "high", "max": "high"}
_ANY_OBJECT = {"type": "object"}

Alternatives = Annotated[int, Field(ge=0, le=20)]


def parse(data: bytes) -> Json:
    """The parser itself refuses NaN, text that is not Unicode, and nesting beyond 200 levels."""
    try:
        body = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "more than 200 levels of nesting")
        raise prism.RequestError(f"invalid JSON: {reason}") from None
    if not isinstance(body, dict):
        raise prism.RequestError("a request must be a JSON object")
    return body


class Body(BaseModel, strict=True, extra="allow"):
    """A field that is null counts as absent, and one that is unknown is ignored."""

    unsupported: ClassVar[Json] = {}
    """Fields of OpenAI's that prism cannot honour, each with the value that asks for nothing."""

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            reason = first["msg"].removeprefix("Value error, ")
            raise prism.RequestError(f"{place}: {reason}" if place else reason) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, harmless in cls.unsupported.items():
            if body.get(name) not in (None, harmless):
                raise ValueError(f"{name} is not supported")
        # To JSON Schema 2.0 is an integer, and data frames write it so.
        whole = {name: int(x) for name, x in body.items() if type(x) is float and x.is_integer()}
        return _present(body | whole)


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    definition: Json = Field({}, alias="schema")


class ResponseFormat(JsonSchema):
    """llama.cpp's clients put a schema beside the type "json_object"."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else self.definition or _ANY_OBJECT
        if self.json_schema is None:
            raise prism.RequestError("response_format.json_schema is missing")
        return self.json_schema.definition


class GenerationBody(Body):
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    max_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = Field(
        None, fail_fast=True
    )
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def options(self) -> Json:
        """The keywords for the model, without those that the body leaves unset."""
        options = {name: getattr(self, name, None) for name in _SHARED.split()}
        if isinstance(options["stop"], list) and len(options["stop"]) > MAX_STOPS:
            raise prism.RequestError(f"stop may have at most {MAX_STOPS} strings")
        # OpenAI's seeds are signed, and only -1 means a random one.
        seed = self.seed % 2**64 if self.seed and self.seed < -1 else self.seed
        options.update(
            max_tokens=self.max_tokens, logit_bias=self.logit_bias, schema=self._schema(), seed=seed
        )
        return _present(options)

    def _schema(self) -> Json | None:
        """`json_schema` may narrow a format that has no schema of its own."""
        formatted = self.response_format.constraint() if self.response_format else None
        if self.json_schema is None:
            return formatted
        if formatted not in (None, _ANY_OBJECT, self.json_schema):
            raise prism.RequestError("give a schema in only one of response_format and json_schema")
        return self.json_schema


class ChatBody(GenerationBody):
    unsupported: ClassVar[Json] = {
        "audio": None,
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "moderation": None,
        "verbosity": "medium",
        "web_search_options": None,
    }

    messages: Any
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", ""] = ""
    chat_template_kwargs: Json | None = None

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise prism.RequestError("top_logprobs needs logprobs to be true")
        options = {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": _EFFORTS.get(self.reasoning_effort, self.reasoning_effort or None),
            "variables": self.chat_template_kwargs,
        }
        return super().options() | _present(options)


class CompletionBody(GenerationBody):
    unsupported: ClassVar[Json] = {"suffix": ""}

    prompt: Any
    best_of: int = 1
    echo: bool = False
    logprobs: Alternatives | None = None

    def options(self) -> Json:
        if self.best_of > self.n:
            raise prism.RequestError("best_of is not supported above n")
        scoring = self.logprobs if self.echo else None
        return super().options() | _present({"logprobs": self.logprobs, "prompt_logprobs": scoring})

    def prompts(self) -> list[Any]:
        return _inputs("prompt", self.prompt, MAX_INPUTS // self.n)


class EmbeddingBody(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def texts(self) -> list[Any]:
        return _inputs("input", self.input, MAX_INPUTS)


def _inputs(name: str, value: Any, most: int) -> list[Any]:
    """A text or a list of token ids is one input. A list of those is several."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    inputs: list[Any] = value if several else [value]
    if len(inputs) > most:
        raise prism.RequestError(f"{name} has {len(inputs)} items, but may have at most {most}")
    if not all(isinstance(x, str) or _is_tokens(x) for x in inputs):
        raise prism.RequestError(f"{name} must be a text, token ids, or a list of either")
    return inputs


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
