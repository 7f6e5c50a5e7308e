"""SentencePiece's two models: BPE by score, which GGUF calls "llama", and unigram ("t5")."""

import numpy as np

from prism.errors import ModelError
from prism.gguf import Metadata
from prism.text.vocabulary import BYTE_ENTRIES, Frame, Kind, Vocabulary, is_valid, spaced_bytes
from prism.text.words import fastest_encoder

_TEXT_KINDS = (Kind.NORMAL, Kind.USER_DEFINED, Kind.UNUSED)


class SentencePiece:
    """Merges the best-scored pair of characters each time, and falls back on bytes."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self.frame = vocabulary.frame(Frame(bos=1, eos=2, adds_bos=True))
        model = _Model(vocabulary, "BPE", add_dummy_prefix=False, remove_extra_whitespaces=False)
        self._encode = fastest_encoder(model.encode, vocabulary.entries)

    def encode(self, text: str) -> list[int]:
        return self._encode(" " + text if self.adds_space else text)

    def piece(self, entry: str, kind: int) -> bytes:
        return spaced_bytes(entry, kind)


class Unigram:
    """Normalises text by the file's table, then spells it with the highest total score."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", False)
        self.frame = vocabulary.frame(Frame(eos=1, adds_eos=True))
        table = metadata.integers("tokenizer.ggml.precompiled_charsmap", np.empty(0))
        self._model = _Model(
            vocabulary,
            "UNIGRAM",
            precompiled_charsmap=table.astype(np.uint8).tobytes(),
            add_dummy_prefix=self.adds_space,
            remove_extra_whitespaces=metadata.flag(
                "tokenizer.ggml.remove_extra_whitespaces", False
            ),
        )

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def piece(self, entry: str, kind: int) -> bytes:
        return spaced_bytes(entry, kind)


class _Model:
    """A model of the `sentencepiece` library, rebuilt from the metadata."""

    def __init__(self, vocabulary: Vocabulary, type: str, **normalizer: object) -> None:
        from sentencepiece import SentencePieceProcessor

        self._vocabulary = vocabulary
        try:
            serialized = _serialize(vocabulary, type, normalizer)
            self._processor = SentencePieceProcessor(model_proto=serialized)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"the SentencePiece vocabulary is damaged: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.replace_missing(
            self._processor.encode(text),
            lambda index: self._processor.encode(text, return_type=str)[index],
        )


def _serialize(vocabulary: Vocabulary, type: str, normalizer: dict[str, object]) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    has_bytes = vocabulary.spellings(Kind.BYTE).keys() == BYTE_ENTRIES.keys()
    kinds = (*_TEXT_KINDS, Kind.BYTE) if has_bytes else _TEXT_KINDS
    model = ModelProto(
        trainer_spec={"model_type": type, "byte_fallback": has_bytes}, normalizer_spec=normalizer
    )
    taken = {""}
    scores = vocabulary.column("scores", 0.0).tolist()
    for token, (entry, kind) in enumerate(zip(vocabulary.entries, vocabulary.kinds, strict=True)):
        if kind in kinds and entry not in taken and _can_occur(entry):
            taken.add(entry)
            model.pieces.add(piece=entry, score=scores[token], type=kind)
        else:
            # The library rejects odd entries, and this keeps the later ids in place.
            model.pieces.add(piece=f" {token}", type=Kind.CONTROL)
    model.pieces.add(piece=" missing", type=Kind.UNKNOWN)
    return bytes(model.SerializeToString())


def _can_occur(entry: str) -> bool:
    """Whether the library may meet `entry` in text, where it has replaced every space."""
    return " " not in entry and "\0" not in entry and is_valid(entry)
