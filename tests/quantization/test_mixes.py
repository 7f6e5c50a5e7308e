import re
import subprocess
from pathlib import Path

import pytest

from prism.gguf import read_gguf
from prism.quantization.mixes import MIXES, choose_formats, find_mix
from tests.architectures import hybrids
from tests.architectures.dense import dense_model
from tests.tiny import tiny_model, write_model

PEER = Path.home() / ".cache/prism-peer/bin/llama-quantize"
WIDE = {"width": 256, "feed_forward": 256, "type": "F16"}
MODELS = {
    "deep": lambda: tiny_model(layers=17, tied=True, **WIDE),
    "shared values": lambda: tiny_model(kv_heads=1, **WIDE),
    "odd widths": lambda: tiny_model(width=96, feed_forward=100),
    "eight experts": lambda: hybrids.with_experts("llama", 8, **WIDE),
    "recurrent": lambda: hybrids.qwen35(experts=5, fused=True),
    "per-layer embeddings": lambda: dense_model("gemma4, shared keys"),
}


def chosen(path, mix, calibrated=False):
    return {name: x.name for name, x in choose_formats(read_gguf(path), mix, calibrated).items()}


@pytest.mark.skipif(not PEER.exists(), reason="llama.cpp is not here")
@pytest.mark.parametrize("model", MODELS)
def test_every_tensor_gets_the_type_that_llama_quantize_gives_it(tmp_path, model):
    path = write_model(tmp_path / "m.gguf", *MODELS[model]())
    for mix in MIXES:
        log = subprocess.run([PEER, "--dry-run", path, mix], capture_output=True, text=True).stderr
        lines = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),.*?(?:\((\w+)\))?$", log, re.MULTILINE)
        assert chosen(path, mix) == {name: (new or old).upper() for name, old, new in lines}, mix


def test_more_bits_go_to_the_usual_places(tmp_path):
    path = write_model(tmp_path / "m.gguf", *MODELS["deep"]())
    types = chosen(path, "Q4_K_M")
    finer = [
        f"blk.{i}.{x}" for i in (0, 1, 4, 7, 10, 13, 14, 15, 16) for x in ("attn_v", "ffn_down")
    ]
    assert [x[:-7] for x in types if types[x] == "Q6_K"] == ["token_embd", *finer]
    downs = [chosen(path, "Q4_0", calibrated=True)[f"blk.{i}.ffn_down.weight"] for i in range(3)]
    assert downs == ["Q4_1", "Q4_1", "Q4_0"]


def test_odd_widths_fall_back(tmp_path):
    types = chosen(write_model(tmp_path / "m.gguf", *MODELS["odd widths"]()), "Q4_K_M")
    names = ("blk.0.attn_q", "blk.0.ffn_down", "blk.0.ffn_norm", "output")
    assert [types[f"{name}.weight"] for name in names] == ["Q5_0", "F16", "F32", "Q8_0"]


def test_short_names():
    assert [find_mix(x) for x in ("q4_k", "Q2_K", "Q6_K")] == ["Q4_K_M", "Q2_K", "Q6_K"]
