"""SentencePiece's BPE, which GGUF calls "llama": merges by score, with bytes as a fallback."""

from prism.errors import ModelError, RequestError
from prism.gguf import Metadata
from prism.text.vocabulary import Kind, Vocabulary, stored_bytes
from prism.text.words import encode_by_word, may_span_cut

_SPACE = "▁"
_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_TEXT_KINDS = (Kind.NORMAL, Kind.USER_DEFINED, Kind.UNUSED)


class SentencePiece:
    """Encodes through the `sentencepiece` library, with a model rebuilt from the metadata."""

    adds_bos = True
    default_bos: int | None = 1
    default_eos: int | None = 2

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        from sentencepiece import SentencePieceProcessor

        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self._needs_whole_text = may_span_cut("\0".join(vocabulary.entries).replace(_SPACE, " "))
        self._no_token = len(vocabulary.entries)
        marked_unknown = min(vocabulary.spellings(Kind.UNKNOWN).values(), default=None)
        self._unknown = vocabulary.token("unknown", marked_unknown)
        try:
            self._processor = SentencePieceProcessor(model_proto=self._model(vocabulary))
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"the SentencePiece vocabulary is damaged: {error}") from None

    def encode(self, text: str) -> list[int]:
        text = " " + text if self.adds_space else text
        return self._encode(text) if self._needs_whole_text else encode_by_word(self._encode, text)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._processor.encode(text)
        if self._no_token not in tokens:
            return tokens
        if self._unknown is None:
            missing = self._processor.encode(text, return_type=str)[tokens.index(self._no_token)]
            raise RequestError(f"the model's vocabulary cannot spell {missing[0]!r}")
        return [self._unknown if token == self._no_token else token for token in tokens]

    def piece(self, entry: str, kind: int) -> bytes:
        if kind == Kind.BYTE and entry in _BYTES:
            return _BYTES[entry]
        return stored_bytes(entry.replace(_SPACE, " "))

    def _model(self, vocabulary: Vocabulary) -> bytes:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        has_bytes = vocabulary.spellings(Kind.BYTE).keys() == _BYTES.keys()
        kinds = (*_TEXT_KINDS, Kind.BYTE) if has_bytes else _TEXT_KINDS
        model = ModelProto(
            trainer_spec={"model_type": "BPE", "byte_fallback": has_bytes},
            normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
        )
        taken = {""}
        scores = vocabulary.column("scores", 0).tolist()
        for token, (entry, kind) in enumerate(
            zip(vocabulary.entries, vocabulary.kinds, strict=True)
        ):
            if kind in kinds and entry not in taken and _can_occur(entry):
                taken.add(entry)
                model.pieces.add(piece=entry, score=scores[token], type=kind)
            else:
                # The library rejects odd entries, and this keeps the later ids in place.
                model.pieces.add(piece=f" {token}", type=Kind.CONTROL)
        model.pieces.add(piece=" unknown", type=Kind.UNKNOWN)
        return bytes(model.SerializeToString())


def _can_occur(entry: str) -> bool:
    """Whether the library may meet `entry` in text, where it has replaced every space."""
    if entry.isprintable():
        return " " not in entry
    return not any(char in " \0" or "\ud800" <= char <= "\udfff" for char in entry)
