"""Good files come from the `gguf` package's writer, and bad ones are packed by hand."""

import struct
import weakref

import gguf
import numpy as np
import pytest
import safetensors.numpy

from prism.errors import ModelError
from prism.formats import FORMATS
from prism.gguf import read_gguf

RNG = np.random.default_rng(0)
WEIGHTS = {
    "vector": RNG.standard_normal(5, np.float32),
    "matrix": RNG.standard_normal((3, 7)).astype(np.float16),
    "stack": RNG.standard_normal((2, 3, 4), np.float32),
}


def write(path, fill=lambda writer: None, tensors=WEIGHTS, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds_the_weights(file):
    assert list(file.tensors) == list(WEIGHTS)
    for name, tensor in file.tensors.items():
        assert (tensor.name, tensor.shape) == (name, WEIGHTS[name].shape)
        np.testing.assert_array_equal(tensor.format.decode(tensor.data), WEIGHTS[name])


def string(text):
    return struct.pack("<Q", len(text)) + text


def setting(key, kind, value):
    return string(key) + struct.pack("<I", kind) + value


def tensor(name, lengths=(8,), kind=0, offset=0):
    fields = struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, kind, offset)
    return string(name) + fields


def packed(settings=(), tensors=(), version=3):
    counts = struct.pack("<IQQ", version, len(tensors), len(settings))
    return b"".join([b"GGUF", counts, *settings, *tensors, bytes(128)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.mark.parametrize("version", [2, 3])
def test_tensors_are_read_only_views_in_numpy_order(path, version):
    content = write(path).read_bytes()
    path.write_bytes(content[:4] + struct.pack("<I", version) + content[8:])
    with read_gguf(path) as file:
        assert (file.path, file.size) == (path, len(content))
        assert_holds_the_weights(file)
        assert not file.tensors["matrix"].data.flags.writeable


@pytest.mark.parametrize("format", FORMATS.values(), ids=repr)
def test_each_type_is_found_by_its_number(path, format):
    raw = RNG.integers(0, 256, (3, format.row_bytes(512)), np.uint8)
    header = packed(tensors=[tensor(b"w", (512, 3), format.id)])[:96]
    path.write_bytes(header + raw.tobytes())
    found = read_gguf(path).tensors["w"]
    assert (found.format, found.shape) == (format, (3, 512))
    np.testing.assert_array_equal(found.data, raw)


@pytest.mark.parametrize(
    ("kind", "value"),
    {
        "UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -2, "UINT32": 2**32 - 1, "INT32": -3,
        "UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.5, "FLOAT64": 0.1, "BOOL": True,
        "STRING": "naïve",
    }.items(),
)  # fmt: skip
def test_every_value_type_alone_and_in_an_array(path, kind, value):
    def fill(writer):
        writer.add_key_value("one", value, gguf.GGUFValueType[kind])
        writer.add_key_value("two", [value] * 2, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])

    metadata = read_gguf(write(path, fill)).metadata
    assert (metadata["one"], type(metadata["one"])) == (value, type(value))
    assert list(metadata["two"]) == [value] * 2


def test_arrays_may_be_nested(path):
    nested = [[1, 2], ["a"], [[0.5]]]
    first, second, third = read_gguf(write(path, lambda x: x.add_array("k", nested))).metadata["k"]
    assert [list(first), list(second), list(map(list, third))] == nested


def test_strings_keep_their_bytes_in_a_file_without_tensors(path):
    tokens = [b"\xff\xfe", b"", b"\0", b"a", b"a"]
    file = read_gguf(write(path, lambda writer: writer.add_token_list(tokens), tensors={}))
    texts = file.metadata.texts("tokenizer.ggml.tokens")
    assert [text.encode("utf-8", "surrogateescape") for text in texts] == tokens
    assert file.tensors == {}


@pytest.mark.parametrize("alignment", [1, 8, 64, 4096])
def test_any_alignment(path, alignment):
    write(path, lambda writer: writer.add_custom_alignment(alignment))
    assert_holds_the_weights(read_gguf(path))


def test_a_file_cut_anywhere_is_an_incomplete_download(path):
    content = write(path, lambda writer: writer.add_token_list(["a", "bc"])).read_bytes()
    for size in range(1, len(content)):
        cut = path.with_name(f"{size}.gguf")
        cut.write_bytes(content[:size])
        with pytest.raises(ModelError, match=f"incomplete download.* but it has {size}\\.") as info:
            read_gguf(cut)
    assert f"at least {len(content)} bytes" in str(info.value)


def test_no_damaged_byte_gives_another_exception(path):
    content = write(path, lambda writer: writer.add_token_scores([1.0, 2.0])).read_bytes()
    refused = 0
    for index in range(len(content)):
        changed = path.with_name(f"{index}.gguf")
        changed.write_bytes(content[:index] + b"\xff" + content[index + 1 :])
        try:
            read_gguf(changed)
        except ModelError:
            refused += 1
    assert refused > 100


HUGE = struct.pack("<Q", 2**60)
ONE = struct.pack("<I", 1)
REFUSALS = {
    "version 0,": packed(version=0),
    "version 1,": packed(version=1),
    "version 4,": packed(version=4),
    "big-endian": packed(version=0x03000000),
    "empty file": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "old GGML": b"tjgg\3\0\0\0",
    "safetensors": safetensors.numpy.save(WEIGHTS),
    "begins with b'PK": b"PK\3\4 and so on",
    "list of tensors": packed()[:8] + HUGE + packed()[16:],
    "list of settings": packed()[:16] + HUGE + packed()[24:],
    "name of a setting": packed([HUGE]),
    "setting 'text'": packed([setting(b"text", 8, HUGE)]),
    "setting 'texts'": packed([setting(b"texts", 9, struct.pack("<I", 8) + HUGE)]),
    "setting 'numbers'": packed([setting(b"numbers", 9, struct.pack("<I", 4) + HUGE)]),
    "'k' nests arrays more than 8": packed([setting(b"k", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "name of a tensor is 65,536 bytes": packed(tensors=[tensor(b"w" * 65536)]),
    "'k' has the unknown value type 13": packed([setting(b"k", 13, ONE)]),
    "setting 'k' appears twice": packed([setting(b"k", 4, ONE)] * 2),
    "is 0, which is not a power": packed([setting(b"general.alignment", 4, bytes(4))]),
    "is 48, which is not a power": packed([setting(b"general.alignment", 4, b"\x30\0\0\0")]),
    "'general.alignment' must be": packed([setting(b"general.alignment", 8, string(b"32"))]),
    "tensor 'w' appears twice": packed(tensors=[tensor(b"w"), tensor(b"w", offset=32)]),
    "'w' has 5 dimensions": packed(tensors=[tensor(b"w", (1,) * 5)]),
    "'w' in the unknown type 999": packed(tensors=[tensor(b"w", kind=999)]),
    "'w' in the type I64": packed(tensors=[tensor(b"w", kind=27)]),
    "Q8_0 tensor 'w' cannot have": packed(tensors=[tensor(b"w", (33,), kind=8)]),
    "F32 tensor 'w' cannot have": packed(tensors=[tensor(b"w", (2**60, 2**60, 0))]),
    "'v' does not follow": packed(tensors=[tensor(b"w"), tensor(b"v", offset=0)]),
    r"'\\x1b\[2J' does not follow": packed(tensors=[tensor(b"\x1b[2J", offset=4)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_is_refused_with_its_cause(path, message):
    path.write_bytes(REFUSALS[message])
    with pytest.raises(ModelError, match=message):
        read_gguf(path)


@pytest.mark.parametrize("kind", [b"\x08\0\0\0", b"\x09\0\0\0\x08\0\0\0", b"\x09" + bytes(7)])
def test_a_damaged_length_does_not_read_a_large_file_as_a_setting(path, kind):
    with path.open("wb") as file:
        file.write(packed([string(b"k") + kind + struct.pack("<Q", 2**27)]))
        file.truncate(2**31)
    with pytest.raises(ModelError, match="'k' takes its header past 128 MiB"):
        read_gguf(path)


def test_a_directory_and_a_missing_file_are_refused(path):
    with pytest.raises(ModelError, match="is a directory"):
        read_gguf(path.parent)
    with pytest.raises(ModelError, match=r"m\.gguf: No such file"):
        read_gguf(path)


@pytest.fixture
def parts(path):
    write(path, split_max_tensors=2, small_first_shard=True)
    return [path.with_name(f"m-0000{number}-of-00003.gguf") for number in (1, 2, 3)]


def test_any_part_opens_a_split_model(parts):
    for part in parts:
        file = read_gguf(part)
        assert_holds_the_weights(file)
        assert (file.path, file.metadata["general.architecture"]) == (parts[0], "llama")
        assert file.size == sum(part.stat().st_size for part in parts)


def test_parts_are_found_beside_a_link(parts, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / "blobs" / str(index)))
    assert_holds_the_weights(read_gguf(parts[0]))


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(ModelError, match=r"Part 3 of 3 .*m-00003-of-00003\.gguf"):
        read_gguf(parts[0])


def test_a_renamed_or_misplaced_part_is_refused(parts, path):
    path.write_bytes(parts[0].read_bytes())
    with pytest.raises(ModelError, match="one of 3 parts"):
        read_gguf(path)
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ModelError, match="not part 3 of 3"):
        read_gguf(parts[0])


def test_parts_of_different_splits_are_refused(parts, path):
    other = write(path.with_name("n.gguf"), split_max_tensors=1)
    other.with_name("n-00002-of-00003.gguf").replace(parts[1])
    with pytest.raises(ModelError, match="should hold 3 tensors, but hold 2"):
        read_gguf(parts[0])


def test_the_mapping_lives_as_long_as_the_last_view(path):
    with read_gguf(write(path, lambda writer: writer.add_token_scores([1.0]))) as file:
        view = file.tensors["vector"].data
    mapping = weakref.ref(view.base.base.obj)
    assert view.tobytes() == WEIGHTS["vector"].tobytes()
    del view
    assert mapping() is None
