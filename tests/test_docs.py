"""The manual: each page's examples run in order, on tiny stand-ins, and its links lead somewhere.

A block marked `python` is code, and one marked `text` right after it is what that code prints.
A block marked `sh`, or not at all, holds command lines.
"""

import io
import re
import shlex
import sys
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import typer
from markdown_it import MarkdownIt

import prism
from prism.cli import main
from prism.cli.app import app
from tests.conversion.checkpoints import write_checkpoint
from tests.encoder import tiny_bert
from tests.server.process import serving
from tests.tiny import tiny_model, write_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands

ONLY_PARSED = re.compile("-ngl|gpu_layers|--ray")
"""They need a GPU or Ray, which have tests of their own."""
OTHER_PROGRAMS = "pip", "lm_eval"
CALIBRATION_TOKENS = 64
"""The default would take longer than all the rest."""

MODELS = (
    "MODEL model.gguf model-f16.gguf small.gguf original.gguf "
    "HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct"
)
TEXTS = "FILE text.txt sentences.txt wiki.test.raw"
DEFAULT_ADDRESS = "127.0.0.1:8080"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def blocks(page):
    return [token for token in tokens(page) if token.type == "fence"]


def anchors(page):
    titles = [y.content for x, y in pairwise(tokens(page)) if x.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def command_lines(block):
    """Without what pipes into them, or where their output goes."""
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(re.sub(r"^[^\"']*\| | > \S+$", "", line), comments=True)
        if words:
            yield ["prism", *words[1:]] if words[0] == "scripts/prism" else words


def terse_model():
    """It ends a reply, a string or an object as soon as it may, so that its JSON is whole."""
    metadata, tensors = tiny_model(context=4096)
    metadata["llama.pooling_type"] = 1
    embedding, head = np.random.default_rng(0).normal(0, 0.1, (2, 320, 64))
    embedding[:, 0] = 10
    head[[metadata["tokenizer.ggml.eos_token_id"], ord('"'), ord("}")], 0] = 3, 2, 1
    return metadata, tensors | {"token_embd.weight": embedding, "output.weight": head}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """All that the examples name. A local path wins over a name on the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prism.gguf.hub.HubRepo", lambda name: pytest.fail(f"{name} is missing"))
    encoder = {"sentence-transformers/all-MiniLM-L6-v2": tiny_bert()}
    for name, model in (dict.fromkeys(MODELS.split(), terse_model()) | encoder).items():
        Path(name).parent.mkdir(exist_ok=True)
        write_model(name, *model)
    write_checkpoint(Path("SOURCE"))
    adapter = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    pair = {"a": np.ones((4, 64)), "b": np.ones((96, 4)) / 100}
    write_model("adapter.gguf", adapter, {f"blk.0.ffn_up.weight.lora_{x}": pair[x] for x in pair})
    for name in TEXTS.split():
        Path(name).write_text("A line of a longer text.\n" * 40)
    requests = next(x for x in blocks(ROOT / "docs/batch.md") if x.info == "json")
    for name in ("in.jsonl", "IN.jsonl"):
        Path(name).write_text(requests.content)


@pytest.fixture
def reader(files, monkeypatch, capsys):
    def quantize(*given, real=prism.quantize, **options):
        return real(*given, **options | {"tokens": CALIBRATION_TOKENS})

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(prism, "quantize", quantize)
    with Reader(partial(monkeypatch.setattr, sys, "stdin"), capsys) as reader:
        yield reader


class Reader(ExitStack):
    """Follows one page. A server that it starts stays up, on a free port, until the page ends."""

    def __init__(self, set_stdin, capsys):
        super().__init__()
        self._set_stdin, self._capsys = set_stdin, capsys
        self._scope, self._server = {"__name__": "example", "prism": prism}, None

    def python(self, source):
        """Gives what it prints."""
        if DEFAULT_ADDRESS in source:
            source = source.replace(DEFAULT_ADDRESS, f"127.0.0.1:{self._server.port}")
        code = compile(source, "example", "exec")
        if not ONLY_PARSED.search(source):
            exec(code, self._scope)
        return self._capsys.readouterr().out

    def command(self, words):
        match words:
            case ["prism", name, *arguments] if ONLY_PARSED.search(shlex.join(arguments)):
                COMMANDS[name].make_context(name, arguments)
            case ["prism", "serve", *arguments]:
                self._server = self.enter_context(serving(*arguments))
            case ["prism", *arguments]:
                self._set_stdin(io.StringIO("Hello\n"))
                status, said = main(arguments), self._capsys.readouterr().err
                assert status == 0 and "error" not in said, (words, said)
            case ["curl", url, "-d", body]:
                path = url.removeprefix(DEFAULT_ADDRESS)
                self._server.http.post(path, content=body).raise_for_status()
            case [program, *_]:
                assert program in OTHER_PROGRAMS or (ROOT / program).is_file(), words


@each_page
def test_the_examples_run(page, reader):
    printed = None
    for block in blocks(page):
        if block.info == "text" and printed is not None:
            assert printed == block.content
        printed = reader.python(block.content) if block.info == "python" else None
        for words in command_lines(block.content) if block.info in ("", "sh") else ():
            reader.command(words)


@each_page
def test_the_links_lead_somewhere(page):
    targets = [x.attrs.get("href") or x.attrs.get("src") for x in spans(page)]
    for link in map(urlsplit, filter(None, targets)):
        if not link.scheme:
            target = page.parent / (link.path or page.name)
            assert target.exists(), link.path
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


@each_page
def test_the_options_in_the_text_exist(page):
    parameters = [x for command in COMMANDS.values() for x in command.params]
    known = {"--help", "--version"}.union(*(x.opts + x.secondary_opts for x in parameters))
    for span in spans(page):
        if span.type == "code_inline" and span.content.startswith(("-", "prism ")):
            assert set(re.findall(r"(?<!\S)--?[a-z][a-z-]*(?!\S)", span.content)) <= known


def test_the_readme_links_every_page():
    linked = {ROOT / x.attrs["href"] for x in spans(PAGES[0]) if x.type == "link_open"}
    assert set(PAGES[1:]) <= linked
