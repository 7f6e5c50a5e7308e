"""The options of one generation. One that is left unset takes the model file's value."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import BadParameter, Option

import prism
from prism.cli.prompts import Escapes, read_text


@dataclass
class Sampling(Escapes):
    """The fields are named as in `prism.Options`."""

    max_tokens: Annotated[
        int | None,
        Option("-n", "--n-predict", "--max-tokens", help="The most new tokens; -1 is no limit."),
    ] = None
    stop: Annotated[
        list[str] | None,
        Option(
            "-r",
            "--reverse-prompt",
            "--stop",
            metavar="TEXT",
            help="Stop at this text. May be repeated.",
        ),
    ] = None
    seed: Annotated[int | None, Option("-s", "--seed", help="-1 is a random seed.")] = None
    temperature: Annotated[
        float | None, Option("--temp", "--temperature", help="0 takes the likeliest token.")
    ] = None
    top_k: Annotated[int | None, Option(help="Keep this many tokens; 0 is off.")] = None
    top_p: Annotated[float | None, Option(help="Keep this much probability; 1 is off.")] = None
    min_p: Annotated[
        float | None, Option(help="Drop tokens below this share of the likeliest; 0 is off.")
    ] = None
    repeat_penalty: Annotated[
        float | None, Option(help="Scale down the logits of recent tokens; 1 is off.")
    ] = None
    presence_penalty: Annotated[
        float | None, Option(help="Subtract this from a recent token's logit, once.")
    ] = None
    frequency_penalty: Annotated[
        float | None, Option(help="Subtract this from a recent token's logit, for each use.")
    ] = None
    repeat_last_n: Annotated[int | None, Option(help="How many tokens count as recent.")] = None
    logit_bias: Annotated[
        list[str] | None,
        Option(
            "-l", "--logit-bias", metavar="ID+BIAS", help="As in 15+1.5 or 15-inf. May be repeated."
        ),
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never pick an end token.")] = False
    draft: Annotated[
        int | None,
        Option("--draft", "--draft-max", help="The most tokens to guess ahead; 0 is off."),
    ] = None

    def options(self) -> "prism.Options":
        options = asdict(self)
        del options["escape"]
        options["stop"] = [self.expand(stop) for stop in self.stop or ()]
        options["logit_bias"] = dict(map(_parse_bias, self.logit_bias or ()))
        return cast("prism.Options", options)


@dataclass
class Shape:
    """What a reply consists of."""

    json_schema: Annotated[
        str | None,
        Option("-j", "--json-schema", metavar="JSON", help="Answer in JSON that fits this schema."),
    ] = None
    json_schema_file: Annotated[
        Path | None, Option("-jf", "--json-schema-file", help="A file that holds the schema.")
    ] = None
    regex: Annotated[str | None, Option(help="Answer with a match of this regex.")] = None
    grammar: Annotated[str | None, Option(help="Answer within this GBNF or Lark grammar.")] = None
    grammar_file: Annotated[Path | None, Option(help="A file that holds the grammar.")] = None
    reasoning: Annotated[
        Literal["on", "off", "auto", "low", "medium", "high"],
        Option("-rea", "--reasoning", help="Whether to reason first, or how hard."),
    ] = "auto"

    def options(self) -> "prism.Options":
        given = {
            "schema": _text_or_file(self.json_schema, self.json_schema_file, "--json-schema"),
            "regex": self.regex,
            "grammar": _text_or_file(self.grammar, self.grammar_file, "--grammar"),
        }
        return cast("prism.Options", {key: x for key, x in given.items() if x is not None})

    def chat_options(self, options: "prism.Options") -> "prism.ChatOptions":
        reasoning = {"on": True, "off": False, "auto": None}.get(self.reasoning, self.reasoning)
        return cast("prism.ChatOptions", {**options, "reasoning": reasoning})


def _text_or_file(text: str | None, file: Path | None, option: str) -> str | None:
    if file and text is not None:
        raise BadParameter(f"give it or {option}-file, not both", param_hint=f"'{option}'")
    return read_text(file) if file else text


def _parse_bias(text: str) -> tuple[int, float]:
    bias = text.lstrip("0123456789")
    with suppress(ValueError):
        if bias.startswith(("+", "-")):
            return int(text.removesuffix(bias)), float(bias)
    raise BadParameter(f"{text!r} is not like 15+1.5 or 15-inf", param_hint="'--logit-bias'")
