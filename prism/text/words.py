"""Encode text a word at a time.

The libraries take time and memory far beyond the size of one long input, and words repeat.
"""

import functools
import re
from collections.abc import Callable, Iterable

from prism.text.vocabulary import SPACE

Encode = Callable[[str], list[int]]

# Every BPE split cuts at these places, whatever lies around them: between an ASCII letter and a
# space, and between a lone newline and a word.
_CUT = r"(?<=[A-Za-z])(?= )|(?<=\S\n)(?=\w)"
# Text with no such place is cut anyway in the end, or it would crash the regex engine.
_LONGEST = 1 << 20
_SHORT = 1 << 10  # Too few words repeat in a text this short to pay for a call each.
_WORD = re.compile(rf".{{1,{_LONGEST}}}?(?:{_CUT}|\Z)|.{{{_LONGEST}}}", re.DOTALL)


def encode_by_word(encode: Encode, text: str) -> list[int]:
    """What `encode(text)` gives, provided that no token spans a cut."""
    if len(text) <= _SHORT:
        return encode(text)
    encode = functools.cache(encode)
    tokens: list[int] = []
    for word in _WORD.finditer(text):
        tokens += encode(word[0])
    return tokens


def fastest_encoder(encode: Encode, entries: Iterable[str]) -> Encode:
    """For a vocabulary with no split: `encode` by word, unless an entry could lie across a cut."""
    may_span_cut = re.search(rf"[A-Za-z][ {SPACE}]|\n\w", "\0".join(entries))
    return encode if may_span_cut else functools.partial(encode_by_word, encode)
