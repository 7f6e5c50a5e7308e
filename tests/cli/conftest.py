import io
import json
import sys
from dataclasses import dataclass

import pytest

import prism
from prism.cli import main
from tests.tiny import tiny_model, write_model


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line that a failure prints, after any about compiling."""
        assert self.status != 0
        (line,) = [x for x in self.err.splitlines() if not x.startswith(("Compiling", "  "))]
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return Result(main([str(x) for x in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cli") / "tiny.gguf", *tiny_model())


@pytest.fixture(scope="session")
def model(path):
    with prism.load(path) as model:
        yield model


@pytest.fixture
def variant(tmp_path):
    """Writes the tiny model with some metadata changed. None removes a key."""

    def write(changes):
        metadata, tensors = tiny_model()
        metadata = {key: value for key, value in (metadata | changes).items() if value is not None}
        return write_model(tmp_path / "variant.gguf", metadata, tensors)

    return write


@pytest.fixture
def calls(monkeypatch):
    """Records the calls of a method of `prism.Model`, as (model, prompt, options)."""

    def watch(name):
        method, seen = getattr(prism.Model, name), []

        def record(model, prompt, **options):
            seen.append((model, prompt, options))
            return method(model, prompt, **options)

        monkeypatch.setattr(prism.Model, name, record)
        return seen

    return watch
