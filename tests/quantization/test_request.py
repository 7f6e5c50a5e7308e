import errno

import gguf
import numpy as np
import pytest

import prism
from prism.gguf import read_gguf
from prism.gguf.draft import Draft
from tests.architectures.variants import variant
from tests.conversion.checkpoints import write_checkpoint
from tests.tiny import tiny_model, write_model

TEXT = "The quick brown fox\njumps over the lazy dog.\n" * 20


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "m.gguf", *tiny_model(feed_forward=224, context=64))


@pytest.fixture
def out(tmp_path):
    (path := tmp_path / "out.gguf").write_bytes(b"as it was")
    return path


def made(source, out, **options):
    return prism.quantize(source, out, "Q4_0", **{"tokens": 512} | options).read_bytes()


def test_the_bytes_depend_on_the_seed_and_not_on_the_threads(source, out):
    assert made(source, out, threads=1) == made(source, out, threads=3) != made(source, out, seed=1)


def test_a_calibration_file_may_be_saved_in_any_way(source, out, tmp_path):
    files = {"clean": TEXT, "windows": f"\ufeff\n{TEXT}\n".replace("\n", "\r\n"), "other": "Hello"}
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    clean, windows, other = (made(source, out, calibration=tmp_path / name) for name in files)
    assert clean == windows != other


def test_a_model_with_no_vocabulary(tmp_path, out):
    source = write_model(tmp_path / "m.gguf", *tiny_model(vocabulary=100, context=32))
    with prism.load(prism.quantize(source, out, "Q8_0", tokens=256)) as a, prism.load(source) as b:
        np.testing.assert_allclose(a.logits([1, 2, 3]), b.logits([1, 2, 3]), atol=0.2)


def test_the_file_is_labelled_and_its_matrices_have_the_type(source, out):
    reader = gguf.GGUFReader(prism.quantize(source, out, "q4_0", method="rtn"))
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert reader.fields["general.quantization_version"].contents() == gguf.GGML_QUANT_VERSION
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_0", "Q8_0"}


def test_a_checkpoint_is_read_at_full_precision(tmp_path, out):
    """Its default conversion is Q8_0, which would bring a warning, and so an error here."""
    folder = write_checkpoint(tmp_path / "tiny")
    full = prism.convert(folder, tmp_path / "full.gguf", "F16")
    assert made(folder, out, method="rtn") == made(full, out, method="rtn")
    for name in (folder, f"{folder}:F32"):
        with pytest.raises(prism.RequestError, match="part of the input"):
            made(name, folder / "model.safetensors", method="rtn")


def test_quantised_input_brings_a_warning_and_keeps_what_already_has_its_type(tmp_path, out):
    source = write_model(tmp_path / "m.gguf", *tiny_model(type="Q8_0", context=64))
    with pytest.warns(prism.PrismWarning, match="already quantised"):
        made(source, out)
    old, new = (read_gguf(path).tensors["output.weight"] for path in (source, out))
    np.testing.assert_array_equal(old.data, new.data)


def test_sdclip_has_defaults_by_width(tmp_path, out):
    metadata, tensors = variant("llama", width=512, feed_forward=32, layers=1, head_width=8)
    for name in ("output.weight", "blk.0.ffn_up.weight"):
        tensors[name][0, 0] = 100
    source = write_model(tmp_path / "m.gguf", metadata, tensors)

    def deviations(type, sdclip):
        file = read_gguf(prism.quantize(source, out, type, method="rtn", sdclip=sdclip))
        tensor = file.tensors["blk.0.ffn_up.weight"]
        return tensor.format.decode(tensor.data)[0, 0] / tensors[tensor.name][0].std()

    found = [deviations(*x) for x in [("Q6_K", True), ("Q8_0", True), ("Q8_0", 5), ("Q8_0", False)]]
    np.testing.assert_allclose(found, [12.85, 20, 5, 512**0.5], rtol=0.02)


def test_progress_reaches_the_end_of_each_stage(source, out):
    last = {}
    made(source, out, progress=lambda stage, done, total: last.update({stage: done == total}))
    assert last["Sampling calibration text"] and last["Quantising to Q4_0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "Q7"}, "Q4_K_M.* but not to 'Q7'"),
        ({"type": 4}, "but not to 4"),
        ({"method": "awq"}, "'gptq' or 'rtn'"),
        ({"method": "rtn", "calibration": "empty"}, "takes no calibration"),
        ({"calibration": "absent"}, "Cannot read absent"),
        ({"calibration": "empty"}, "no text"),
        ({"calibration": "latin"}, "not UTF-8"),
        ({"tokens": 0}, "tokens must be"),
        ({"seed": -1}, "seed must be"),
        ({"sdclip": float("nan")}, "sdclip must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_options(source, out, monkeypatch, options, message):
    monkeypatch.chdir(out.parent)
    out.with_name("empty").write_bytes(b" \r\n")
    out.with_name("latin").write_bytes(b"caf\xe9!")
    with pytest.raises(prism.RequestError, match=message):
        prism.quantize(source, out, **options)
    assert out.read_bytes() == b"as it was"


@pytest.mark.parametrize(
    ("name", "value"),
    [("blk.1.ffn_up.weight", np.nan), ("output_norm.weight", np.inf), ("output.weight", 1e9)],
)
def test_bad_weights_are_refused_by_name(tmp_path, out, name, value):
    metadata, tensors = variant("llama")
    tensors[name].flat[-1] = value
    with pytest.raises(prism.ModelError, match=name):
        made(write_model(tmp_path / "m.gguf", metadata, tensors), out)


def test_no_input_is_ever_overwritten(source, out, tmp_path):
    before = source.read_bytes()
    (link := tmp_path / "link.gguf").hardlink_to(source)
    for target, options in [(source, {}), (link, {}), (out, {"calibration": out})]:
        with pytest.raises(prism.RequestError, match="part of the input"):
            made(source, target, **options)
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), prism.ModelError)],
)
def test_a_failure_leaves_nothing_behind(source, out, monkeypatch, error, raised):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(Draft, "write", fail)
    with pytest.raises(raised):
        made(source, out)
    assert out.read_bytes() == b"as it was"
    assert set(out.parent.iterdir()) == {source, out}
