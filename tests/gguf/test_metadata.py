import numpy as np
import pytest

from prism.errors import ModelError
from prism.gguf import Metadata

VALUES = {"integer": 0, "real": 0.5, "flag": False, "text": "", "texts": ["a"], "array": [7]}


@pytest.mark.parametrize("getter", VALUES)
@pytest.mark.parametrize("key", VALUES)
def test_a_getter_takes_only_its_own_type(getter, key):
    get = getattr(Metadata(VALUES), getter)
    if getter == key or (getter, key) == ("real", "integer"):
        assert get(key, "unused") == VALUES[key]
    else:
        with pytest.raises(ModelError, match=f"'{key}' must be"):
            get(key, None)


@pytest.mark.parametrize("getter", VALUES)
def test_a_missing_key_needs_a_default(getter):
    get = getattr(Metadata({}), getter)
    assert get("absent", None) is None
    with pytest.raises(ModelError, match="lacks the setting 'absent'"):
        get("absent")


def test_a_value_for_each_layer_is_not_taken_for_one_value():
    with pytest.raises(ModelError, match="'heads' must be an integer"):
        Metadata({"heads": np.array([8])}).integer("heads")


def test_it_is_a_read_only_mapping():
    metadata = Metadata(VALUES)
    assert dict(metadata) == VALUES
    with pytest.raises(TypeError):
        metadata["integer"] = 1


def test_a_list_of_integers_holds_no_fraction():
    metadata = Metadata({"whole": np.array([1, 2], np.int8), "real": np.array([1, np.nan])})
    assert metadata.integers("whole").tolist() == [1, 2]
    with pytest.raises(ModelError, match="must be a list of integers"):
        metadata.integers("real")
