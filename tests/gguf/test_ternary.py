"""The four layouts of Bonsai's ternary weights, two of which share a type number."""

import gguf
import numpy as np
import pytest

import prism
from prism.errors import ModelError
from prism.formats import FORMATS
from prism.gguf import read_gguf
from tests.tiny import tiny_model, write_model

MODERN, LEGACY = FORMATS["Q2_0"], FORMATS["Q2_0_LEGACY"]
both_layouts = pytest.mark.parametrize("format", [MODERN, LEGACY], ids=repr)


def encode(type, digits, scales):
    """Blocks of 128 digits from 0 to 2, each with a float16 scale, as rows of bytes."""
    scales = scales.view(np.uint8).reshape(-1, 2)
    if type == "PTQ1_0":
        runs = np.split(np.pad(digits, [(0, 0), (0, 2)]), [80, 120], axis=1)
        numbers = np.hstack([[81, 27, 9, 3, 1] @ run.reshape(len(run), 5, -1) for run in runs])
        return np.hstack([(256 * numbers + 242) // 243, scales]).astype(np.uint8)
    codes = digits.reshape(-1, FORMATS[type].weights // 4, 4) @ [1, 4, 16, 64]
    return np.hstack([scales.repeat(len(codes) // len(scales), axis=0), codes]).astype(np.uint8)


def ternary_model(type):
    """The same weights whatever the type."""
    metadata, tensors = tiny_model("qwen3", width=128, feed_forward=384)
    rng = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            shape = tensor[0].decode(tensor[1]).shape
            digits = rng.integers(0, 3, (np.prod(shape) // 128, 128))
            scales = rng.uniform(0.04, 0.12, (len(digits), 1)).astype(np.float16)
            if type == "F32":
                tensors[name] = ((digits - 1) * scales).reshape(shape)
            else:
                tensors[name] = FORMATS[type], encode(type, digits, scales).reshape(shape[0], -1)
    return metadata, tensors


def test_every_layout_gives_the_same_logits(tmp_path):
    def logits(type):
        with prism.load(write_model(tmp_path / f"{type}.gguf", *ternary_model(type))) as model:
            return model.logits(list(range(40)))

    exact, first = logits("F32"), logits("Q2_0")
    assert np.sum((first - exact) ** 2) / np.sum(exact**2) < 2e-3
    for type in ("Q2_0_LEGACY", "PQ2_0", "PTQ1_0"):
        np.testing.assert_array_equal(logits(type), first)


def write(path, format, shapes, version=2, other_type=None, **options):
    writer = gguf.GGUFWriter(path, "qwen3", **options)
    writer.add_key_value(
        "general.quantization_version", version, gguf.GGUFValueType.get_type(version)
    )
    tensors = {}
    for name, (rows, width) in enumerate(shapes):
        raw = np.random.default_rng(name).integers(-128, 128, (rows, format.row_bytes(width)), "i1")
        writer.add_tensor(str(name), raw, raw_shape=(rows, width), raw_dtype=format.id)
        tensors[str(name)] = format, raw.tobytes()
    if other_type:
        writer.add_tensor("other", np.zeros(4, other_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def read(path):
    return {name: (x.format, x.data.tobytes()) for name, x in read_gguf(path).tensors.items()}


def assert_incomplete(path, content, sizes):
    for size in sizes:
        path.write_bytes(content[:size])
        with pytest.raises(ModelError, match=f"{path.name} is an incomplete download"):
            read_gguf(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@both_layouts
@pytest.mark.parametrize(
    "shapes",
    [[(32, 128)] * 2, [(33, 128)], [(1, 128), (33, 128)], [(33, 128), (1, 128)]],
    ids=["by offsets", "by size", "by size after a tie", "by offsets before a tie"],
)
def test_the_layout_is_found(path, format, shapes):
    tensors = write(path, format, shapes)
    assert read(path) == tensors


@both_layouts
def test_the_last_tensor_need_not_be_padded(path, format):
    tensors = write(path, format, [(33, 128)])
    path.write_bytes(path.read_bytes()[: -(-33 * format.row_bytes(128) % 32)])
    assert read(path) == tensors


@both_layouts
def test_offsets_count_for_more_than_bytes_after_the_end(path, format):
    tensors = write(path, format, [(32, 128)] * 2)
    path.write_bytes(path.read_bytes() + bytes(1000))
    assert read(path) == tensors


@pytest.mark.parametrize("shapes", [[(1, 128)] * 2, [(64, 64)] * 2])
def test_tiny_or_narrow_tensors_are_modern(path, shapes):
    tensors = write(path, MODERN, shapes)
    assert read(path) == tensors


@both_layouts
def test_a_file_cut_anywhere_is_an_incomplete_download(path, format):
    write(path, format, [(16, 128)] * 2)
    content = path.read_bytes()
    assert_incomplete(path, content, range(1, len(content)))


def test_a_cut_is_noticed_when_only_the_size_tells_the_layout(path):
    write(path, MODERN, [(64, 128)])
    content = path.read_bytes()
    legacy_size = len(content) - 64 * (36 - 34)
    assert_incomplete(path, content, [legacy_size - 1, *range(legacy_size + 1, len(content))])


@both_layouts
@pytest.mark.parametrize("per_part", [1, 2])
def test_the_parts_of_a_split_model_share_one_layout(path, format, per_part):
    shapes = [(32, 128)] * (2 * per_part - 1) + [(1, 128)]
    tensors = write(path, format, shapes, split_max_tensors=per_part, small_first_shard=True)
    part = path.with_name("m-00002-of-00003.gguf")
    assert read(part) == tensors
    content = part.read_bytes()
    assert_incomplete(part, content, [len(content) - 1, len(content) - 500])


def test_offsets_that_fit_neither_layout_are_refused(path):
    write(path, LEGACY, [(32, 128)] * 2)
    offset, wrong = ((32 * size).to_bytes(8, "little") for size in (34, 35))
    path.write_bytes(path.read_bytes().replace(offset, wrong) + bytes(1000))
    with pytest.raises(ModelError, match="'1' does not follow"):
        read_gguf(path)


def test_an_unsupported_type_in_a_legacy_file_is_named(path):
    write(path, LEGACY, [(32, 128)] * 2, other_type=np.int64)
    with pytest.raises(ModelError, match="'other' in the type I64"):
        read_gguf(path)


def test_the_third_layout_is_refused_by_its_version(path):
    write(path, LEGACY, [(32, 128)] * 2, version="TQ2_0_G128")
    with pytest.raises(ModelError, match="TQ2_0_G128"):
        read_gguf(path)


def test_any_other_version_is_passed_over(path):
    tensors = write(path, LEGACY, [(32, 128)] * 2, version=[1, 2])
    assert read(path) == tensors
