"""Encode text a word at a time.

The libraries take time and memory far beyond the size of one long input, and words repeat.
"""

import functools
import re
from collections.abc import Callable

# Every BPE split cuts at these places, whatever lies around them: between an ASCII letter and a
# space, and between a lone newline and a word.
_CUT = r"(?<=[A-Za-z])(?= )|(?<=\S\n)(?=\w)"
# Text with no such place is cut anyway in the end, or it would crash the regex engine.
_LONGEST = 1 << 20
_WORD = re.compile(rf".{{1,{_LONGEST}}}?(?:{_CUT}|\Z)|.{{{_LONGEST}}}", re.DOTALL)


def encode_by_word(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """What `encode(text)` gives, provided that no token spans a cut."""
    encode = functools.cache(encode)
    tokens: list[int] = []
    for word in _WORD.finditer(text):
        tokens += encode(word[0])
    return tokens


def may_span_cut(text: str) -> bool:
    """Whether a token with this text could lie across a cut."""
    return re.search(r"[A-Za-z] |\n\w", text) is not None
