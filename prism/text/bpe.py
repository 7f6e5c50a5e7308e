"""BPE by a list of merges, over bytes (which GGUF calls "gpt2") or characters ("gemma4")."""

from prism.errors import ModelError
from prism.gguf import Metadata
from prism.text.library import MISSING, Pipeline
from prism.text.splits import find_split
from prism.text.vocabulary import SPACE, Frame, Kind, Vocabulary, spaced_bytes, stored_bytes
from prism.text.words import encode_by_word, fastest_encoder

# Entries spell a visible byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_INVISIBLE)
}


class BytePairs:
    """Splits text into words, then merges the bytes of each."""

    adds_space = False

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from tokenizers import models, normalizers

        split = find_split(metadata.text("tokenizer.ggml.pre", ""))
        self.frame = vocabulary.frame(Frame(adds_bos=split.adds_bos))
        composes = metadata.flag("tokenizer.ggml.normalizer.nfc", split.composes)
        model = models.BPE(
            *_tables(metadata, vocabulary),
            unk_token=None if split.drops_missing_bytes else MISSING,
            ignore_merges=split.takes_whole_words,
        )
        normalizer = normalizers.NFC() if composes else None
        self._pipeline = Pipeline(vocabulary, normalizer, split.splitter(), model)

    def encode(self, text: str) -> list[int]:
        return encode_by_word(self._pipeline.encode, text)

    def piece(self, entry: str, kind: int) -> bytes:
        if kind != Kind.USER_DEFINED and all(map(_BYTES.__contains__, entry)):
            return bytes(map(_BYTES.__getitem__, entry))
        return stored_bytes(entry)


class CharacterPairs:
    """Merges the characters of the whole text, and falls back on bytes, as SentencePiece does."""

    adds_space = False

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from tokenizers import models, normalizers

        self.frame = vocabulary.frame(Frame(adds_bos=True))
        model = models.BPE(*_tables(metadata, vocabulary), unk_token=MISSING, byte_fallback=True)
        pipeline = Pipeline(vocabulary, normalizers.Replace(" ", SPACE), None, model)
        self._encode = fastest_encoder(pipeline.encode, vocabulary.entries)

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def piece(self, entry: str, kind: int) -> bytes:
        return spaced_bytes(entry, kind)


def _tables(
    metadata: Metadata, vocabulary: Vocabulary
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The tokens and merges that encoding can reach, in the library's form."""
    entries, tokens = vocabulary.entries, vocabulary.valid_entries()
    pairs = []
    for merge in metadata.texts("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if left + right in tokens:
            try:
                # Sharing the entries' strings takes a third of the memory of keeping new ones.
                pairs.append((entries[tokens[left]], entries[tokens[right]]))
            except KeyError as error:
                raise ModelError(f"the merge {merge!r} needs the missing token {error}") from None
    tokens[MISSING] = vocabulary.missing
    return tokens, pairs
