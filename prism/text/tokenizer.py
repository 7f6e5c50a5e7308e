"""Text to token ids and back, by whichever algorithm a file names."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Protocol

from prism.errors import ModelError, RequestError
from prism.gguf import Metadata
from prism.text.bpe import BytePairs
from prism.text.sentence_piece import SentencePiece
from prism.text.special import SpecialTokens, unescape
from prism.text.stream import StreamDecoder
from prism.text.vocabulary import CONTROL_KINDS, Kind, Vocabulary, stored_bytes


class Algorithm(Protocol):
    """How ordinary text maps to tokens, and what holds where a file does not say."""

    adds_space: bool
    adds_bos: bool
    default_bos: int | None
    default_eos: int | None

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that lies between two special tokens."""

    def piece(self, entry: str, kind: int) -> bytes:
        """The bytes of text that a vocabulary entry stands for."""


class _NoAlgorithm:
    """Stands in where a model works on token ids alone."""

    adds_space = adds_bos = False
    default_bos: int | None = None
    default_eos: int | None = None

    def encode(self, text: str) -> list[int]:
        return []

    def piece(self, entry: str, kind: int) -> bytes:
        return b""


_ALGORITHMS: dict[str, Callable[[Metadata, Vocabulary], Algorithm]] = {
    "gpt2": BytePairs,
    "llama": SentencePiece,
}
_NO_VOCABULARY = ("none", "no_vocab", "test")


class Tokenizer:
    """The tokenizer that a file's metadata describes. Any number of threads may share one."""

    def __init__(self, metadata: Metadata) -> None:
        name = metadata.text("tokenizer.ggml.model", "none")
        if name in _ALGORITHMS:
            vocabulary = Vocabulary(metadata)
            if not vocabulary.entries:
                raise ModelError(f"the file names the tokenizer {name!r} but has no tokens")
            algorithm = _ALGORITHMS[name](metadata, vocabulary)
        elif name in _NO_VOCABULARY:
            vocabulary, algorithm = Vocabulary(Metadata({})), _NoAlgorithm()
        else:
            raise ModelError(
                f"the tokenizer {name!r} is not supported: "
                "prism has SentencePiece ('llama') and byte-level BPE ('gpt2')"
            )
        self._algorithm = algorithm
        self._entries, self._kinds = vocabulary.entries, vocabulary.kinds

        self.bos = vocabulary.token("bos", algorithm.default_bos)
        self.eos = vocabulary.token("eos", algorithm.default_eos)
        ends = (self.eos, vocabulary.token("eot"), vocabulary.token("eom"))
        self.end_tokens = vocabulary.end_tokens.union(end for end in ends if end is not None)
        self.adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", algorithm.adds_bos)
        self._adds_eos = metadata.flag("tokenizer.ggml.add_eos_token", False)

        control = vocabulary.spellings(*CONTROL_KINDS)
        user_defined = vocabulary.spellings(Kind.USER_DEFINED)
        self._control = SpecialTokens(control)
        self._user_defined = SpecialTokens(user_defined)
        self._special = SpecialTokens(user_defined | control)

    def __len__(self) -> int:
        return len(self._entries)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """The tokens of `text`.

        `add_special` adds the BOS and EOS tokens that the file asks for. With `parse_special`, the
        spelling of a control token gives that token; without, it is text like any other.
        """
        if not self._entries:
            raise RequestError("this model has no vocabulary: pass token ids instead of text")
        _check_text(text)
        tokens = []
        if add_special and self.adds_bos and self.bos is not None:
            tokens.append(self.bos)
        for part in self._special.split(text) if parse_special else [text]:
            tokens += [part] if isinstance(part, int) else self._encode_plain(unescape(part))
        if add_special and self._adds_eos and self.eos is not None:
            tokens.append(self.eos)
        return tokens

    def escape(self, text: str) -> str:
        """Mark `text` so that it encodes as plain text, even within a string that is parsed."""
        return self._control.escape(text)

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of a whole sequence. Control tokens are spelled out only with `special`."""
        if not isinstance(tokens, Iterable):
            raise RequestError(f"expected a list of token ids, not {type(tokens).__name__}")
        decoder = self.decoder(continuation=False, special=special)
        return "".join(map(decoder.push, map(self._checked, tokens))) + decoder.finish()

    def decoder(self, continuation: bool = True, special: bool = False) -> StreamDecoder:
        """A decoder for one stream. A `continuation` of earlier text keeps its first space."""
        drop_space = self._algorithm.adds_space and not continuation
        return StreamDecoder(functools.partial(self._piece, special), drop_space)

    def piece(self, token: int) -> bytes:
        """The bytes of one token, which need not be whole characters, or a control's spelling."""
        return self._piece(True, self._checked(token))

    def _encode_plain(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._user_defined.split(text):
            tokens += [part] if isinstance(part, int) else self._algorithm.encode(part)
        return tokens

    def _piece(self, special: bool, token: int) -> bytes:
        # A model may pad its output with rows that the vocabulary lacks.
        kind = self._kinds[token] if 0 <= token < len(self._kinds) else Kind.UNUSED
        if kind in CONTROL_KINDS:
            return stored_bytes(self._entries[token]) if special else b""
        return b"" if kind == Kind.UNUSED else self._algorithm.piece(self._entries[token], kind)

    def _checked(self, token: int) -> int:
        try:
            token = operator.index(token)
        except TypeError:
            raise RequestError(f"a token id is an integer, not {token!r}") from None
        if self._entries and not 0 <= token < len(self):
            raise RequestError(f"token id {token} is outside the vocabulary of {len(self)} tokens")
        return token


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise RequestError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}"
        ) from None
