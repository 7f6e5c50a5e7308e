"""The options that bring text in: the prompt, the system prompt and the chat template."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import prism

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_STDIN = Path("-")


@dataclass
class Escapes:
    escape: Annotated[bool, Option(help=r"Expand \n, \t and the like in prompts.")] = True

    def expand(self, text: str) -> str:
        if not self.escape:
            return text
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


@dataclass
class Prompt(Escapes):
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The prompt.")] = None
    file: Annotated[
        Path | None, Option("-f", "--file", help="A file that follows -p; - is standard input.")
    ] = None

    def read(self) -> str:
        file = self.file
        if self.prompt is None and file is None:
            if sys.stdin.isatty():
                raise prism.RequestError("there is no prompt: use -p TEXT, -f FILE or a pipe")
            file = _STDIN
        # Escapes make up for what a command line cannot hold. In a file they are the user's text.
        content = read_text(file).removesuffix("\n") if file else None
        return "\n\n".join(filter(None, (self.expand(self.prompt or ""), content)))


@dataclass
class Template:
    chat_template_file: Annotated[
        Path | None, Option(help="A Jinja template to use in place of the model's.")
    ] = None

    def template(self) -> str | None:
        return read_text(self.chat_template_file) if self.chat_template_file else None


@dataclass
class Framing(Template, Escapes):
    """What surrounds the user's words in a conversation."""

    system: Annotated[
        str | None, Option("-sys", "--system-prompt", "--system", help="The system prompt.")
    ] = None

    def opening(self) -> list[dict[str, str]]:
        if self.system is None:
            return []
        return [{"role": "system", "content": self.expand(self.system)}]


def read_text(path: Path) -> str:
    try:
        return sys.stdin.read() if path == _STDIN else path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        name = "standard input" if path == _STDIN else path
        raise prism.RequestError(
            f"{name} is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
