"""Byte-level BPE, which GGUF calls "gpt2": split into words, then merge their bytes by rank."""

from prism.errors import ModelError
from prism.gguf import Metadata
from prism.text.splits import find_split
from prism.text.vocabulary import Kind, Vocabulary, stored_bytes
from prism.text.words import encode_by_word

# Entries spell a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_INVISIBLE)
}


class BytePairs:
    """Encodes through the `tokenizers` library, with a model rebuilt from the metadata."""

    adds_space = False
    default_bos: int | None = None
    default_eos: int | None = None

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        split = find_split(metadata.text("tokenizer.ggml.pre", ""))
        self.adds_bos = split.adds_bos

        tokens, merges = _tables(vocabulary.entries, metadata.texts("tokenizer.ggml.merges"))
        model = models.BPE(tokens, merges, ignore_merges=split.takes_whole_words)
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
        return encode_by_word(lambda word: self._tokenizer.encode(word).ids, text)

    def piece(self, entry: str, kind: int) -> bytes:
        if kind != Kind.USER_DEFINED and all(map(_BYTES.__contains__, entry)):
            return bytes(map(_BYTES.__getitem__, entry))
        return stored_bytes(entry)


def _tables(entries: list[str], merges: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The tokens and merges that encoding can reach, in the library's form."""
    # Bytes are spelled with printable characters, so no merge can lead to any other entry.
    tokens = {entry: token for token, entry in enumerate(entries) if entry.isprintable()}
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left + right in tokens:
            try:
                # Sharing the entries' strings takes a third of the memory of keeping new ones.
                pairs.append((entries[tokens[left]], entries[tokens[right]]))
            except KeyError as error:
                raise ModelError(f"the merge {merge!r} needs the missing token {error}") from None
    return tokens, pairs
