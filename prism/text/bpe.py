"""Byte-level BPE, which GGUF calls "gpt2": split into words, then merge their bytes by rank."""

import functools
import re
from collections.abc import Container, Iterator, Sequence

from prism.errors import ModelError
from prism.gguf import Metadata
from prism.text.splits import find_split
from prism.text.vocabulary import Kind, Vocabulary, stored_bytes

# Entries spell a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_INVISIBLE)
}

# Text up to a place where every split cuts, whatever lies around it: between an ASCII letter and
# a space, or between a lone newline and a word.
_STRETCH = re.compile(r".+?(?:(?<=[A-Za-z])(?= )|(?<=\S\n)(?=\w)|\Z)", re.DOTALL)


class BytePairs:
    """Encodes through the `tokenizers` library, with a model rebuilt from the metadata."""

    adds_space = False
    default_bos: int | None = None
    default_eos: int | None = None

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        split = find_split(metadata.text("tokenizer.ggml.pre", ""))
        self.adds_bos = split.adds_bos

        # Bytes are spelled with printable characters, so no merge can lead to any other entry.
        tokens = {
            entry: token for token, entry in enumerate(vocabulary.entries) if entry.isprintable()
        }
        merges = list(_pairs(metadata.texts("tokenizer.ggml.merges"), tokens))
        try:
            model = models.BPE(tokens, merges, ignore_merges=split.takes_whole_words)
        except Exception as error:  # The library has no class of its own.
            raise ModelError(f"tokenizer.ggml.merges does not fit the tokens: {error}") from None

        self._tokenizer = Tokenizer(model)
        if metadata.flag("tokenizer.ggml.normalizer.nfc", split.composes):
            self._tokenizer.normalizer = normalizers.NFC()
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )

    def encode(self, text: str) -> list[int]:
        # The library takes over 100 bytes for each one of its input, and words repeat.
        encode = functools.cache(lambda stretch: self._tokenizer.encode(stretch).ids)
        tokens: list[int] = []
        for stretch in _STRETCH.finditer(text):
            tokens += encode(stretch[0])
        return tokens

    def piece(self, entry: str, kind: int) -> bytes:
        if kind != Kind.USER_DEFINED and all(map(_BYTES.__contains__, entry)):
            return bytes(map(_BYTES.__getitem__, entry))
        return stored_bytes(entry)


def _pairs(merges: Sequence[str], entries: Container[str]) -> Iterator[tuple[str, str]]:
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left + right in entries:
            yield left, right
