import json

import pytest

import prism
from prism.cli import main
from tests.server.process import started, wait_until
from tests.tiny import tiny_model, write_model


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    metadata, tensors = tiny_model()
    metadata["llama.pooling_type"] = 1
    return write_model(tmp_path_factory.mktemp("batch") / "tiny.gguf", metadata, tensors)


@pytest.fixture(scope="session")
def model(path):
    with prism.load(path, threads=1) as model:
        yield model


class Job:
    """`prism batch`, on two files of its own."""

    def __init__(self, path, folder, capsys):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(path), str(self.source), str(self.target), "-t", "1"]
        self._capsys = capsys

    def write(self, *lines):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        self.source.write_text("".join(f"{text}\n" for text in texts))

    def run(self, *options):
        assert main([*self.arguments, *map(str, options)]) == 0
        self.said = self._capsys.readouterr().err
        return self.records()

    def refusal(self, *options):
        """It must leave the output as it was."""
        before = self.target.read_bytes() if self.target.exists() else b""
        assert main([*self.arguments, *map(str, options)]) != 0
        assert (self.target.read_bytes() if self.target.exists() else b"") == before
        return self._capsys.readouterr().err.splitlines()[-1]

    def started(self, *options):
        return started(*self.arguments, *options)

    def wait_for_records(self, count, process):
        def written():
            assert process.poll() is None, process.stderr.read()
            return self.target.exists() and self.target.read_bytes().count(b"\n") >= count

        wait_until(written)

    def records(self):
        lines = self.target.read_bytes().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]

    def texts(self):
        return [record["response"]["body"]["choices"][0]["text"] for record in self.records()]


@pytest.fixture
def job(path, tmp_path, capsys):
    return Job(path, tmp_path, capsys)


@pytest.fixture
def long_job(job, model):
    """Gives the texts that it must come to."""
    prompts, options = [f"Line {n}" for n in range(400)], {"max_tokens": 24, "seed": 1}
    job.write(*({"prompt": prompt} | options for prompt in prompts))
    return [x.text for x in model.generate(prompts, **options)]
