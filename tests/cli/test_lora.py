import numpy as np
import pytest

import prism
from tests.tiny import write_model

GREEDY = "--raw", "-p", "Hello", "--temp", 0, "-n", 12


@pytest.fixture
def lora(tmp_path):
    rng, name = np.random.default_rng(0), "blk.0.ffn_up.weight"
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    tensors = {
        f"{name}.lora_a": rng.normal(size=(4, 64)),
        f"{name}.lora_b": rng.normal(size=(96, 4)),
    }
    return write_model(tmp_path / "adapter.gguf", metadata, tensors)


def test_an_adapter_is_applied_at_its_scale(cli, path, lora):
    def text(**options):
        with prism.load(path, **options) as model:
            return model.generate("Hello", temperature=0, max_tokens=12).text + "\n"

    plain, whole, scaled = text(), text(lora=lora), text(lora=lora, lora_scale=-0.5)
    assert len({plain, whole, scaled}) == 3
    assert cli("run", path, *GREEDY, "--lora", lora).out == whole
    assert cli("run", path, *GREEDY, "--lora", lora, "--lora-scale", 0).out == plain
    assert cli("run", path, *GREEDY, "--lora-scaled", f"{lora}:-0.5").out == scaled


def test_refusals(cli, path, lora):
    for arguments, message in [
        (["--lora", path], "not a LoRA adapter"),
        (["--lora", lora.with_name("absent.gguf")], "absent.gguf"),
        (["--lora", lora, "--lora-scale", "nan"], "lora_scale"),
        (["--lora-scale", 2], "no adapter"),
        (["--lora-scaled", lora], "FILE:SCALE"),
        (["--lora", lora, "--lora-scaled", f"{lora}:1"], "replaces"),
    ]:
        assert message in cli("run", path, *GREEDY, *arguments).error
