"""A file's tokens: how each is spelled, what kind it is, and which of them end a reply."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.errors import ModelError, RequestError
from prism.gguf import Metadata

SPACE = "\u2581"
BYTE_ENTRIES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_INVALID = re.compile("[\ud800-\udfff]")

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
        "<|tool_response>",
    }
)
# A gpt-oss reply is several messages, each on a channel. Without these they would run together.
_CHANNEL_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`, which are SentencePiece's own."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CONTROL_KINDS = (Kind.CONTROL, Kind.UNKNOWN)


class Frame(NamedTuple):
    """The tokens that open and close a text, and whether encoding adds them."""

    bos: int | None = None
    eos: int | None = None
    adds_bos: bool = False
    adds_eos: bool = False


class Vocabulary:
    """The entries of a tokenizer, whatever its algorithm. A token is an index into them."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.entries: list[str] = metadata.texts("tokenizer.ggml.tokens", [])
        self.kinds: list[int] = self.column("token_type", Kind.NORMAL).astype(int).tolist()

        ends = {token: entry for token, entry in enumerate(self.entries) if entry in _END_SPELLINGS}
        for token in ends:
            self.kinds[token] = Kind.CONTROL
        has_channels = {"<|return|>", "<|call|>"} <= set(ends.values())
        self.marks = _CHANNEL_MARKS if has_channels else ()
        """Control tokens that belong to a reply: they are printed, and do not end it."""
        self.end_tokens = {token for token, entry in ends.items() if entry not in self.marks}

        self.missing = len(self.entries)
        """What an algorithm gives for text that the entries cannot spell. It is no token."""
        marked_unknown = self.kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in self.kinds else None
        self._unknown = self.token("unknown", marked_unknown)

    def column(self, name: str, default: float) -> NDArray[np.generic]:
        """An array of the metadata that has a number, of the default's kind, for each token."""
        key = f"tokenizer.ggml.{name}"
        get = self._metadata.integers if isinstance(default, int) else self._metadata.array
        values = get(key, np.full(len(self.entries), default))
        if values.shape != (len(self.entries),):
            raise ModelError(f"{key} has {values.size} values for {len(self.entries)} tokens")
        return values

    def token(self, role: str, default: int | None = None) -> int | None:
        """The token with a role such as "bos". Converters write an id out of range for "none"."""
        token = self._metadata.integer(f"tokenizer.ggml.{role}_token_id", default)
        return token if token is not None and 0 <= token < len(self.entries) else None

    def frame(self, default: Frame) -> Frame:
        """What the file says, and `default` where it does not."""
        return Frame(
            self.token("bos", default.bos),
            self.token("eos", default.eos),
            self._metadata.flag("tokenizer.ggml.add_bos_token", default.adds_bos),
            self._metadata.flag("tokenizer.ggml.add_eos_token", default.adds_eos),
        )

    def replace_missing(self, tokens: list[int], text_at: Callable[[int], str]) -> list[int]:
        """Put the unknown token for `missing`, or refuse the text behind that index."""
        if self.missing not in tokens:
            return tokens
        if self._unknown is None:
            text = text_at(tokens.index(self.missing))
            raise RequestError(f"the model's vocabulary cannot spell {text!r:.40}")
        return [self._unknown if token == self.missing else token for token in tokens]

    def valid_entries(self) -> dict[str, int]:
        """The tokens whose entries are valid UTF-8, which are all that text can lead to."""
        return {entry: token for token, entry in enumerate(self.entries) if is_valid(entry)}

    def spellings(self, *kinds: Kind) -> dict[str, int]:
        """The tokens of some kinds, by spelling."""
        return {
            self.entries[token]: token for token, kind in enumerate(self.kinds) if kind in kinds
        }


def is_valid(entry: str) -> bool:
    return entry.isprintable() or not _INVALID.search(entry)


def spaced_bytes(entry: str, kind: int) -> bytes:
    """The text of an entry in SentencePiece's notation for spaces and bytes."""
    if kind == Kind.BYTE and entry in BYTE_ENTRIES:
        return BYTE_ENTRIES[entry]
    return stored_bytes(entry.replace(SPACE, " "))


def stored_bytes(entry: str) -> bytes:
    """An entry as the file holds it, which need not be valid UTF-8."""
    return entry.encode(errors="surrogateescape")
