"""Text to token ids and back, by whichever algorithm a file names."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from prism.errors import ContextError, ModelError, RequestError
from prism.gguf import Metadata
from prism.text.bpe import BytePairs, CharacterPairs
from prism.text.sentence_piece import SentencePiece, Unigram
from prism.text.special import SpecialTokens, unescape
from prism.text.stream import StreamDecoder
from prism.text.vocabulary import CONTROL_KINDS, Frame, Kind, Vocabulary, stored_bytes
from prism.text.word_piece import WordPiece


class Algorithm(Protocol):
    """How ordinary text maps to tokens."""

    adds_space: bool
    frame: Frame

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that lies between two special tokens."""

    def piece(self, entry: str, kind: int) -> bytes:
        """The bytes of text that a vocabulary entry stands for."""


class _NoAlgorithm:
    """Stands in where a model works on token ids alone."""

    adds_space = False
    frame = Frame()

    def encode(self, text: str) -> list[int]:
        return []

    def piece(self, entry: str, kind: int) -> bytes:
        return b""


_ALGORITHMS: dict[str, Callable[[Metadata, Vocabulary], Algorithm]] = {
    "gpt2": BytePairs,
    "gemma4": CharacterPairs,
    "llama": SentencePiece,
    "t5": Unigram,
    "bert": WordPiece,
}
_SLICE = 1 << 15
_NO_VOCABULARY = ("none", "no_vocab", "test")


class Tokenizer:
    """The tokenizer that a file's metadata describes. Any number of threads may share one."""

    def __init__(self, metadata: Metadata) -> None:
        name = metadata.text("tokenizer.ggml.model", "none")
        if name == "gpt2" and metadata.text("tokenizer.ggml.pre", "") == "gemma4":
            name = "gemma4"  # As Gemma's vocabulary is written for other architectures.
        if name in _ALGORITHMS:
            vocabulary = Vocabulary(metadata)
            if not vocabulary.entries:
                raise ModelError(f"the file names the tokenizer {name!r} but has no tokens")
            algorithm = _ALGORITHMS[name](metadata, vocabulary)
        elif name in _NO_VOCABULARY:
            vocabulary, algorithm = Vocabulary(Metadata({})), _NoAlgorithm()
        else:
            known = ", ".join(map(repr, _ALGORITHMS))
            raise ModelError(f"the tokenizer {name!r} is not supported: prism has {known}")
        self._algorithm = algorithm
        self._entries, self._kinds = vocabulary.entries, vocabulary.kinds
        self._marks = frozenset(vocabulary.marks)
        self.adds_space = algorithm.adds_space

        self.bos, self.eos, self.adds_bos, self.adds_eos = algorithm.frame
        ends = (self.eos, vocabulary.token("eot"), vocabulary.token("eom"), *vocabulary.end_tokens)
        self.end_tokens = frozenset(end for end in ends if end is not None)

        control = vocabulary.spellings(*CONTROL_KINDS)
        user_defined = vocabulary.spellings(Kind.USER_DEFINED)
        greedy = _greedy_spellings(metadata, {*control, *user_defined})
        self.control_tokens = frozenset(control.values())
        self._control = SpecialTokens(control)
        self._user_defined = SpecialTokens(user_defined, greedy)
        self._special = SpecialTokens(user_defined | control, greedy)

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
        if add_special and self.adds_eos and self.eos is not None:
            tokens.append(self.eos)
        return tokens

    def require_room(self, text: str, context: int) -> None:
        """Refuses a text that is far too long, without the cost of encoding all of it."""
        if len(text) < 8 * context:
            return
        count = 0
        for end in range(_SLICE, len(text), _SLICE):
            count += len(self.encode(text[end - _SLICE : end], False, parse_special=True))
            if count > 2 * context:
                raise ContextError(
                    f"the prompt has about {count * len(text) // end} tokens, which leaves no room "
                    f"in a context of {context}; shorten it or raise the context"
                )

    def escape(self, text: str) -> str:
        """Mark `text` so that it encodes as plain text, even within a string that is parsed."""
        return self._control.escape(text)

    def split_controls(self, text: str) -> Iterator[str | int]:
        """The control tokens that `text` spells, and the text between them."""
        return self._control.split(text)

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of a whole sequence. Control tokens are spelled out only with `special`."""
        if not isinstance(tokens, Iterable):
            raise RequestError(f"expected a list of token ids, not {type(tokens).__name__}")
        decoder = self.decoder(continuation=False, special=special)
        return "".join(map(decoder.push, map(self._checked, tokens))) + decoder.finish()

    def decoder(
        self, continuation: bool = True, special: bool = False, marks: str = ""
    ) -> StreamDecoder:
        """A decoder for one stream. A `continuation` of earlier text keeps its first space.

        It spells out the control tokens that occur in `marks`, or with `special` all of them.
        """
        named = (self._entries[x] for x in self.split_controls(marks) if isinstance(x, int))
        piece = functools.partial(self._piece, None if special else self._marks.union(named))
        return StreamDecoder(piece, drop_space=self.adds_space and not continuation)

    def piece(self, token: int) -> bytes:
        """The bytes of one token, which need not be whole characters, or a control's spelling."""
        return self._piece(None, self._checked(token))

    def pieces(self, count: int) -> list[bytes]:
        """The `piece` of the first `count` tokens. Those past the vocabulary's end are empty."""
        return [self._piece(None, token) for token in range(count)]

    def _encode_plain(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in self._user_defined.split(text):
            tokens += [part] if isinstance(part, int) else self._algorithm.encode(part)
        return tokens

    def _piece(self, shown: frozenset[str] | None, token: int) -> bytes:
        # A model may pad its output with rows that the vocabulary lacks.
        kind = self._kinds[token] if 0 <= token < len(self._kinds) else Kind.UNUSED
        if kind in CONTROL_KINDS:
            entry = self._entries[token]
            return stored_bytes(entry) if shown is None or entry in shown else b""
        return b"" if kind == Kind.UNUSED else self._algorithm.piece(self._entries[token], kind)

    def _checked(self, token: int) -> int:
        try:
            token = operator.index(token)
        except TypeError:
            raise RequestError(f"a token id is an integer, not {token!r}") from None
        if self._entries and not 0 <= token < len(self):
            raise RequestError(f"token id {token} is outside the vocabulary of {len(self)} tokens")
        return token


def _greedy_spellings(metadata: Metadata, spellings: set[str]) -> set[str]:
    """Phi-3's added tokens take the whitespace after them, which GGUF has no key to say."""
    model = f"{metadata.get('general.architecture')} {metadata.get('general.name')}"
    # Phi-4 has the same architecture, and another vocabulary.
    is_phi3 = metadata.get("tokenizer.ggml.model") == "llama" and re.search(r"(?i)phi.?3", model)
    return spellings - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise RequestError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: it holds the lone surrogate {text[error.start]!r}"
        ) from None
