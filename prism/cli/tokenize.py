"""`prism tokenize`"""

from typing import Annotated

from typer import Option

import prism
from prism.cli.loading import Source
from prism.cli.output import AsJson, write, write_json
from prism.cli.progress import StageDisplay
from prism.cli.prompts import Prompt


def tokenize(
    source: Source,
    prompt: Prompt,
    bos: Annotated[bool, Option(help="Add the BOS and EOS tokens that the model asks for.")] = True,
    parse_special: Annotated[bool, Option(help="Read control tokens in the text.")] = True,
    ids: Annotated[bool, Option("--ids", help="Print only the list of ids.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the tokens of a text."""
    text = prompt.read()
    with StageDisplay() as progress:
        tokenizer = prism.load_tokenizer(source.name, progress=progress)
    tokens = tokenizer.encode(text, add_special=bos, parse_special=parse_special)
    if ids:
        write(f"{tokens}\n")  # A list of integers is JSON already.
        return
    pieces = {token: tokenizer.piece(token) for token in set(tokens)}
    if as_json:
        texts = {token: piece.decode(errors="replace") for token, piece in pieces.items()}
        write_json({"tokens": tokens, "pieces": [texts[token] for token in tokens]})
    else:
        lines = {token: f"{token:6} {_quoted(piece)}\n" for token, piece in pieces.items()}
        write("".join(map(lines.__getitem__, tokens)))


def _quoted(piece: bytes) -> str:
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return repr(piece)
