"""A file's tokens: how each is spelled, what kind it is, and which of them end a reply."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError
from prism.gguf import Metadata

# Files often name one end token while the model uses another, so these count by their spelling.
_END_SPELLINGS = frozenset(
    {
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
    }
)


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`, which are SentencePiece's own."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CONTROL_KINDS = (Kind.CONTROL, Kind.UNKNOWN)


class Vocabulary:
    """The entries of a tokenizer, whatever its algorithm. A token is an index into them."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.entries: list[str] = metadata.texts("tokenizer.ggml.tokens", [])
        self.kinds: list[int] = self.column("token_type", Kind.NORMAL).astype(int).tolist()

        ends = {token: entry for token, entry in enumerate(self.entries) if entry in _END_SPELLINGS}
        for token in ends:
            self.kinds[token] = Kind.CONTROL
        # In gpt-oss, <|end|> only separates the channels of one reply.
        has_channels = {"<|return|>", "<|call|>"} <= set(ends.values())
        self.end_tokens = frozenset(
            token for token, entry in ends.items() if not (has_channels and entry == "<|end|>")
        )

    def column(self, name: str, default: int) -> NDArray[np.generic]:
        """An array of the metadata that has one number for each token."""
        key = f"tokenizer.ggml.{name}"
        values = self._metadata.array(key, np.full(len(self.entries), default))
        if values.shape != (len(self.entries),):
            raise ModelError(f"{key} has {values.size} values for {len(self.entries)} tokens")
        return values

    def token(self, role: str, default: int | None = None) -> int | None:
        """The token with a role such as "bos". Converters write an id out of range for "none"."""
        token = self._metadata.integer(f"tokenizer.ggml.{role}_token_id", default)
        return token if token is not None and 0 <= token < len(self.entries) else None

    def spellings(self, *kinds: Kind) -> dict[str, int]:
        """The tokens of some kinds, by spelling."""
        return {
            self.entries[token]: token for token, kind in enumerate(self.kinds) if kind in kinds
        }


def stored_bytes(entry: str) -> bytes:
    """An entry as the file holds it, which need not be valid UTF-8."""
    return entry.encode(errors="surrogateescape")
