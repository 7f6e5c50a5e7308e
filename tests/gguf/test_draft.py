import struct

import gguf
import numpy as np

from prism.formats import FORMATS
from prism.gguf import read_gguf
from prism.gguf.draft import Draft
from tests.gguf.test_file import WEIGHTS, setting, write

NUMBERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float64")


def fill(writer):
    writer.add_custom_alignment(128)
    writer.add_file_type(1)
    for kind in NUMBERS:
        getattr(writer, f"add_{kind}")(kind, 7)
    writer.add_array("list", ["a", "b"])


def copy(source, path, **changes):
    formats = dict.fromkeys(WEIGHTS, FORMATS["F32"])
    with read_gguf(source) as file, Draft(path, file, formats, changes) as draft:
        for name in reversed(WEIGHTS):
            place = draft.file.tensors[name].data
            draft.write(place, WEIGHTS[name].astype(np.float32).view(np.uint8))
            np.testing.assert_array_equal(place.view(np.float32), WEIGHTS[name])
    reader = gguf.GGUFReader(path)
    for tensor, values in zip(reader.tensors, WEIGHTS.values(), strict=True):
        np.testing.assert_array_equal(tensor.data, values)
    return settings(path)


def settings(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: b"".join(x.tobytes() for x in f.parts) for key, f in fields if key[:5] != "GGUF."}


def test_settings_keep_their_bytes_and_their_order(tmp_path):
    source = write(tmp_path / "a.gguf", fill)
    expected = settings(source)
    for key, value in {"general.file_type": 15, "new": 2}.items():
        expected[key] = setting(key.encode(), 4, struct.pack("<I", value))
    found = copy(source, tmp_path / "b.gguf", **{"general.file_type": 15, "new": 2})
    assert list(found.items()) == list(expected.items())


def test_the_parts_of_a_split_model_become_one_file(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=2)
    found = copy(tmp_path / "a-00002-of-00002.gguf", tmp_path / "b.gguf")
    assert list(found) == ["general.architecture"]
