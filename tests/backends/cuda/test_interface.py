"""The public calls, with GPU layers."""

import subprocess
import sys

import numpy as np
import pytest

import prism
from prism.backends import split
from tests.architectures.hybrids import qwen35
from tests.backends.harness import error
from tests.encoder import tiny_bert
from tests.tiny import tiny_model, write_model

PROMPT = [5, 6, 7, 8] * 18
GREEDY = {"max_tokens": 10, "temperature": 0, "ignore_eos": True}
ALONE = {"draft": 0, "cache": False}


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "m.gguf", *tiny_model(tied=True))


@pytest.mark.parametrize("gpu_layers", [1, "all"])
@pytest.mark.parametrize("make", [tiny_model, qwen35])
def test_batches_reuse_and_speculation_give_the_text_of_the_cpu(gpu, tmp_path, make, gpu_layers):
    path = write_model(tmp_path / "m.gguf", *make(tied=True))
    with prism.load(path) as model:
        first = model.generate(PROMPT, **GREEDY, **ALONE).tokens
        prompts = [[*PROMPT, *first, 9], [1, 2], PROMPT[:70]]
        expected = [x.tokens for x in model.generate(prompts, **GREEDY, **ALONE)]
    with prism.load(path, gpu_layers=gpu_layers) as model:
        assert model.generate(PROMPT, **GREEDY, draft=4).tokens == first
        found = model.generate(prompts, **GREEDY, draft=4)
    assert [x.tokens for x in found] == expected
    assert found[0].usage.cached_tokens >= len(PROMPT) - 1


def test_a_lone_call_repeats_exactly_and_candidates_sample_as_all_logits_do(gpu, tmp_path):
    path = write_model(tmp_path / "m.gguf", *tiny_model(type="Q8_0", vocabulary=3000))
    options = {"max_tokens": 8, "seed": 1, "repeat_penalty": 1.3, "logit_bias": {3: 2}} | ALONE
    with prism.load(path, gpu_layers="auto") as model:
        assert model.gpu_layers == 2
        once, again = (model.generate([1, 2], logprobs=2, **options) for _ in range(2))
        assert once.logprobs == again.logprobs
        assert model.generate([1, 2], **options).tokens == once.tokens


def test_embeddings(gpu, tmp_path):
    path, texts = write_model(tmp_path / "m.gguf", *tiny_bert()), [[1, 2, 3], list(range(40))]
    with prism.load(path) as on_cpu, prism.load(path, gpu_layers="all") as on_gpu:
        assert error(on_gpu.embed(texts), on_cpu.embed(texts)) < 1e-6


def test_a_request_that_the_gpu_cannot_hold_is_refused_and_closing_frees_it(emulated, path):
    emulated.memory = split.HEADROOM + (5 << 20)
    with prism.load(path, gpu_layers="all", context=1 << 16) as model:
        with pytest.raises(prism.PrismError, match="of GPU memory"):
            model.generate([1] * 60000, max_tokens=1)
        assert np.isfinite(model.logits([1, 2])).all()
        with pytest.raises(prism.PrismError, match="profiled"):
            model.profile()
    assert not emulated.allocations


def test_a_run_on_the_cpu_loads_nothing_of_this_backend(path):
    code = (
        f"import prism, sys; prism.load({str(path)!r}).generate([1], max_tokens=1); "
        "print([name for name in sys.modules if 'cupy' in name or 'backends.cuda' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
