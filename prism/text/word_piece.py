"""WordPiece, which GGUF calls "bert": split into words, then take the longest piece each time."""

from prism.gguf import Metadata
from prism.text.library import MISSING, Pipeline
from prism.text.vocabulary import CONTROL_KINDS, SPACE, Frame, Vocabulary, spaced_bytes
from prism.text.words import encode_by_word


class WordPiece:
    """Encodes through the `tokenizers` library, with a model rebuilt from the metadata."""

    adds_space = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from tokenizers import models, normalizers, pre_tokenizers

        # Files disagree on what to call CLS and SEP, but every such model needs both.
        cls = vocabulary.token("cls", vocabulary.token("bos", 101))
        sep = vocabulary.token("separator", vocabulary.token("eos", 102))
        sep = vocabulary.token("seperator", sep)  # As llama.cpp spells it.
        self.frame = Frame(cls, sep, adds_bos=True, adds_eos=True)

        # GGUF marks the pieces that start a word, and the library those that do not.
        tokens = {
            entry[1:] if entry.startswith(SPACE) else f"##{entry}": token
            for entry, token in vocabulary.valid_entries().items()
            if vocabulary.kinds[token] not in CONTROL_KINDS
        }
        unknown = vocabulary.token("unknown", 100)
        tokens[MISSING] = vocabulary.missing if unknown is None else unknown
        lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", True)
        strip_accents = metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
        self._pipeline = Pipeline(
            vocabulary,
            normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents),
            pre_tokenizers.BertPreTokenizer(),
            models.WordPiece(tokens, unk_token=MISSING),
        )

    def encode(self, text: str) -> list[int]:
        return encode_by_word(self._pipeline.encode, text)

    def piece(self, entry: str, kind: int) -> bytes:
        return spaced_bytes(entry, kind)
