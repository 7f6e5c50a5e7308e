"""A rotated file must act as the plain model whose weights have the rotation multiplied in."""

from contextlib import suppress

import numpy as np
import pytest

from prism.architectures import build_decoder
from prism.errors import ModelError
from prism.gguf import GgufFile, Metadata, read_gguf
from prism.graph import ops
from tests.architectures.test_forward import error
from tests.architectures.variants import rotated, variant
from tests.tiny import write_model

PREFIX = "prism.hadamard."


def unrotated(metadata, tensors):
    """In float64. W H diag(s) serves for a matmul and for the rows of the embedding alike."""
    keys = {key.removeprefix(PREFIX): value for key, value in metadata.items()}
    run, values = np.arange(keys["block_size"]), iter(keys["sign_values"])
    block = (-1.0) ** np.bitwise_count(run[:, None] & run) / np.sqrt(len(run))
    signs = {width: [next(values) for _ in range(width)] for width in keys["sign_widths"]}
    plain = dict(tensors)
    for name in keys["weight_names"] + keys.get("inverse_weight_names", []):
        width = tensors[name].shape[-1]
        plain[name] = tensors[name] @ np.kron(np.eye(width // len(run)), block)
        plain[name] *= signs[width] if keys["sign_mode"] == "explicit" else 1
    return plain


CASES = {
    "version 1": ({}, {}),
    "version 2": ({"tied": True}, {}),
    "plain embedding": ({}, {"embedding": False}),
    "plain tied head": ({"tied": True}, {"embedding": False}),
    "some weights": ({}, {"listed": ["attn_k", "ffn_up"]}),
    "identity": ({}, {"sign_mode": "identity"}),
    "short runs": ({}, {"block_size": 4, "gdn_v_grouped": True}),
    "fused, with biases": ({"fused": True, "extras": ["bias"]}, {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_logits(tmp_path, family, case):
    shape, keys = CASES[case]
    metadata, tensors = variant(family, **shape)
    metadata = rotated(metadata, tensors, **keys)
    assert error(tmp_path, metadata, tensors, unrotated(metadata, tensors)) < 1e-6
    assert error(tmp_path, metadata, tensors, tensors) > 0.1, "ignoring the keys would pass"


@pytest.fixture
def build(tmp_path):
    """Settings go straight to the builder, since the writer drops empty lists."""

    def build(family="llama", tied=False, **keys):
        metadata, tensors = variant(family, tied=tied)
        file = read_gguf(write_model(tmp_path / "m.gguf", metadata, tensors))
        metadata = Metadata(rotated(metadata, tensors, **keys))
        return build_decoder(GgufFile(file.path, file.size, metadata, file.tensors))

    return build


def test_weights_with_the_same_input_share_one_transform(build):
    transforms = [node for node in build().graph.nodes if isinstance(node.op, ops.Hadamard)]
    assert len(transforms) == 1 + 2 * 4 + 1


def test_identity_needs_no_signs(build):
    assert build(sign_mode="identity", sign_widths=None, sign_values=None).vocabulary == 320


REQUIRED = ("version", "block_size", "transform", "axis", "sign_mode", "sign_widths", "sign_values")
QUERY = "blk.0.attn_q.weight"
REFUSALS = {
    **{f"lacks the setting '{PREFIX}{key}'": {key: None} for key in REQUIRED},
    "'prism.hadamard.seed', which prism does not apply": {"seed": 1},
    "version is 3": {"version": 3},
    "qwen2 cannot be rotated": {"family": "qwen2"},
    "transform is 'dct'": {"transform": "dct"},
    "axis is 'output'": {"axis": "output"},
    "sign_mode is 'random'": {"sign_mode": "random"},
    "block_size is 0": {"block_size": 0},
    "block_size is 24": {"block_size": 24},
    "does not divide 96, .*ffn_down": {"block_size": 64, "sign_mode": "identity"},
    "does not divide 64, .*token_embd": {"block_size": 128, "sign_mode": "identity"},
    "gdn_v_grouped' must be true or false": {"gdn_v_grouped": "yes"},
    "weight_names is missing": {"weight_names": None},
    "weight_names is .* empty": {"weight_names": []},
    "repeats 'blk.0.attn_q": {"weight_names": [QUERY, QUERY]},
    "'blk.2.attn_q.weight', which the file lacks": {"weight_names": ["blk.2.attn_q.weight"]},
    "cannot list 'output_norm": {"weight_names": ["output_norm.weight"]},
    "cannot list 'token_embd": {"weight_names": ["token_embd.weight"]},
    "inverse_weight_names cannot list": {"inverse_weight_names": [QUERY]},
    "inverse_weight_names repeats": {"inverse_weight_names": ["token_embd.weight"] * 2},
    "sign_widths is empty": {"sign_widths": [], "sign_values": []},
    "repeats a width": {"sign_widths": [64, 64, 32]},
    "holds 0, not a positive": {"sign_widths": [96, 64, 0]},
    "holds 80, not a positive multiple of 32": {"sign_widths": [80, 64, 16]},
    "holds 160 signs, but must hold 192": {"sign_widths": [96, 64, 32]},
    "holds 160 signs, but must hold 64": {"sign_widths": [64]},
    "lacks 96, .*ffn_down": {"sign_widths": [64], "sign_values": [1] * 64},
    "only 1 and -1": {"sign_values": [1] * 159 + [0]},
    "false in version 1": {"tied_output": True},
    "true in version 2": {"tied": True, "tied_output": None},
    "rotated embedding needs 2": {"tied": True, "version": 1, "tied_output": False},
    "has an 'output.weight'": {"version": 2, "tied_output": True},
    "embedding is not rotated": {"tied": True, "inverse_weight_names": []},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_rotation_that_cannot_be_applied_is_refused_with_its_cause(build, message):
    with pytest.raises(ModelError, match=message):
        build(**REFUSALS[message])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", [*REQUIRED, "weight_names", "inverse_weight_names", "tied_output"])
def test_any_absurd_setting_gives_a_refusal_or_a_graph(build, key):
    lists = [["4"], [96.0, 64.0], [True], np.full(160, np.nan), np.array([2**63, 2**62], "u8")]
    for value in [1, -1, 2**63, 0.5, True, "4", *lists]:
        with suppress(ModelError):
            assert build(**{key: value}).vocabulary == 320
