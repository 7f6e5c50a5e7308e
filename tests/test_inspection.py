import pytest

import prism
from tests.tiny import tiny_model, write_model


def test_inspect_lists_tensors_and_plans_memory(tmp_path):
    metadata, tensors = tiny_model(type="Q8_0")
    path = write_model(tmp_path / "m.gguf", metadata, tensors)
    found = prism.inspect(path)
    assert (found.path, found.nbytes, found.refusal) == (path, path.stat().st_size, None)
    assert found.metadata["llama.block_count"] == 2
    assert [x.name for x in found.tensors] == list(tensors)
    first = found.tensors[0]
    assert (first.type, first.shape, first.nbytes) == ("Q8_0", (320, 64), 320 * 2 * 34)
    assert 512 * 64 * 4 < found.plan.nbytes < found.plan.nbytes_without_reuse / 2


def test_a_vocabulary_alone_can_be_inspected_and_tokenize_but_not_load(tmp_path):
    path = write_model(tmp_path / "m.gguf", tiny_model()[0], {})
    found = prism.inspect(path)
    assert found.plan is None
    assert "only a vocabulary" in found.refusal
    assert prism.load_tokenizer(path).encode("AB") == [65, 66]
    with pytest.raises(prism.ModelError, match="only a vocabulary"):
        prism.load(path)
