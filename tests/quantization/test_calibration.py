from datetime import date

import pytest

import prism
from prism.progress import silent
from prism.quantization import calibration
from tests.tiny import tiny_model, write_model


def test_samples_differ_and_a_quarter_are_conversations(tmp_path):
    with prism.load(write_model(tmp_path / "m.gguf", *tiny_model())) as model:
        sequences = calibration.sample(model, 8, 400, 0, silent)
        texts = [model.tokenizer.decode(tokens, special=True) for tokens in sequences]
    assert list(map(len, sequences)) == [400] * 8
    assert len({text[-50:] for text in texts}) == 8
    assert [text.count("<|im_start|>user") >= 2 for text in texts] == [False] * 6 + [True] * 2


def test_a_long_text_is_read_all_through(tmp_path):
    tokenizer = prism.load_tokenizer(write_model(tmp_path / "m.gguf", *tiny_model()))
    sequences = calibration.from_text("".join(x * 50_000 for x in "1234"), tokenizer, 4, 64)
    assert [set(tokenizer.decode(tokens)) for tokens in sequences] == [{x} for x in "1234"]
    assert list(map(len, sequences)) == [64] * 4


def conversation(path, template):
    metadata, tensors = tiny_model()
    with prism.load(
        write_model(path, metadata | {"tokenizer.chat_template": template}, tensors)
    ) as model:
        return model.tokenizer.decode(calibration.sample(model, 4, 32, 0, silent)[-1])


def test_today_s_date_has_no_part_in_the_result(tmp_path):
    text = conversation(
        tmp_path / "m.gguf", "Now {{ strftime_now('%F') }}{{ messages[0].content }}"
    )
    assert text.startswith("Now 20") and str(date.today()) not in text


def test_a_broken_template_leaves_only_documents(tmp_path):
    with pytest.warns(prism.PrismWarning, match="no conversations"):
        assert conversation(tmp_path / "m.gguf", "{% if %}").startswith("It was nearly midnight")
