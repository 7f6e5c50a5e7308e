from hypothesis import given
from hypothesis import strategies as st

from prism.gguf import Metadata
from prism.text import StopMatcher, Tokenizer
from tests.text.vocabulary import tiny_vocabulary

TOKENIZER = Tokenizer(Metadata(tiny_vocabulary()))


def decoded(tokens):
    decoder = TOKENIZER.decoder()
    return [*map(decoder.push, tokens), decoder.finish()]


def emitted(stops, chunks):
    matcher = StopMatcher(stops)
    return [*map(matcher.push, chunks), matcher.finish()], matcher.stopped


def test_a_character_is_emitted_once_it_is_whole():
    assert decoded("🦙".encode()) == ["", "", "", "🦙", ""]


def test_bytes_that_form_no_character_are_replaced():
    assert decoded(b"\xffa\xf0\x9f") == ["\ufffd", "a", "", "", "\ufffd"]


def test_control_tokens_and_padding_give_nothing():
    assert decoded([0xC3, 318, 320, 0xA9]) == ["", "", "", "é", ""]


@given(st.binary())
def test_joined_chunks_equal_the_unstreamed_text(data):
    assert "".join(decoded(data)) == TOKENIZER.decode(data) == data.decode(errors="replace")


def test_no_part_of_a_stop_string_is_emitted():
    matcher = StopMatcher(["O P Q"])
    assert [matcher.push(text) for text in ("N O", " P", " Q")] == ["N ", "", ""]
    assert matcher.stopped
    assert matcher.push("R") == matcher.finish() == ""


def test_a_held_tail_is_released_on_a_mismatch_or_at_the_end():
    assert emitted(["O P Q"], ["O", " P", " R", " O"]) == (["", "", "O P R", " ", "O"], False)


def test_an_empty_stop_string_is_ignored():
    assert emitted([""], ["a"]) == (["a", ""], False)


def test_a_match_waits_for_one_that_would_start_earlier():
    assert emitted(["bc", "abcd"], ["abc", "d"]) == (["", "", ""], True)
    assert emitted(["bc", "abcd"], ["abc"]) == (["", "a"], True)


@given(st.lists(st.text("ab", max_size=4), max_size=3), st.lists(st.text("abc", max_size=3)))
def test_the_earliest_stop_wins_however_the_text_arrives(stops, chunks):
    text = "".join(chunks)
    starts = [text.index(stop) for stop in stops if stop and stop in text]
    parts, stopped = emitted(stops, chunks)
    assert ("".join(parts), stopped) == (text[: min(starts, default=None)], bool(starts))
