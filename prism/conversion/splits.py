"""Finds the GGUF name for the way a checkpoint's tokenizer cuts text into words.

One rule can be spelled in many ways, so rules are compared by where they cut a varied text.
"""

import json
import random
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from prism.conversion.checkpoint import unsupported
from prism.text.splits import SPLITS

# Where several names mean the same, these are the ones that every GGUF reader knows.
_USUAL_NAMES = ("llama-bpe", "qwen2", "smollm", "tekken", "gpt-2")
_FRAGMENTS = (
    *map(chr, range(0x20, 0x7F)),
    *("word", "Word", "WORD", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL"),
    *("12", "1234567", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\r") * 4,
    # Other spaces, marks, cases, scripts, numerals, punctuation and symbols.
    *"\u00a0\u3000\u0301\u093f\u00e9\u00c9\u01c5\u02b0\u0436\u0627\u0915\u3042\u4f60\ud55c",
    *"\u0663\u00bd\u2163\u2026\u3002\uff0c\u201c\u20ac\U0001f999",
)
_PROBE = "".join(random.Random(0).choices(_FRAGMENTS, k=4000))


def identify_split(pre_tokenizer: Mapping[str, Any] | None, takes_whole_words: bool) -> str:
    """The value of `tokenizer.ggml.pre` for the "pre_tokenizer" of a `tokenizer.json`."""
    shell = {"pre_tokenizer": pre_tokenizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    refusal = unsupported(f"a tokenizer that splits text by {pre_tokenizer!r}")
    try:
        words = Tokenizer.from_str(json.dumps(shell)).pre_tokenizer.pre_tokenize_str(_PROBE)
    except Exception as error:  # The library has no class of its own.
        raise refusal from error
    for name in (*_USUAL_NAMES, *SPLITS):
        split = SPLITS[name]
        is_alike = split.takes_whole_words == takes_whole_words
        if is_alike and split.splitter().pre_tokenize_str(_PROBE) == words:
            return name
    raise refusal
