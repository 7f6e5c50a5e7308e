"""Keep a reply within a grammar, by ruling out tokens before each is sampled."""

import functools
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from prism.errors import RequestError
from prism.formats.fields import Floats
from prism.text import Grammar, Tokenizer
from prism.text.grammar import LARK

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# For each byte of a mask, the most that its eight tokens' logits may be.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)
# A recursive GBNF grammar parses every character of every token, which the default forbids.
_ITEMS_PER_TOKEN = 5_000_000
_INDEX_BYTES_PER_TOKEN = 600  # Measured.


class Constraint:
    """How far one reply has come in its grammar."""

    def __init__(self, index: "LLTokenizer", grammar: Grammar) -> None:
        self._index, self._grammar = index, grammar

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
        """Never a copy of another reply's, which would share its lexer and so its limits."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_max_items=_ITEMS_PER_TOKEN, verbose_errors=False)
        return LLMatcher(self._index, self._grammar.serialized(), log_level=0, limits=limits)

    def allowed(self) -> bytes:
        """A bit for each token, set if it may come next."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def mask(self, logits: Floats) -> None:
        """Give -inf to the tokens that may not come next."""
        ceilings = _CEILINGS.take(np.frombuffer(self.allowed(), np.uint8), axis=0).ravel()
        np.minimum(logits, ceilings[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            subject = self._grammar.subject
            cause = _tidied(self._matcher.get_error(), subject.startswith(LARK))
            raise RequestError(f"{subject} cannot be used: {cause}")


class Grammars:
    """Starts constraints for one model. Its tokens are indexed when first needed."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        take_memory: Callable[[int, str], None] = lambda nbytes, subject: None,
    ) -> None:
        self._tokenizer, self._vocabulary, self._take_memory = tokenizer, vocabulary, take_memory
        self._lock = threading.Lock()

    def start(self, grammar: Grammar, deferred: bool = False) -> Constraint:
        """A `deferred` constraint takes no memory, and finds no fault, until it is used."""
        with self._lock:
            constraint = Constraint(self._index, grammar)
        if not deferred:
            constraint.allowed()  # Refuses a grammar that no text can start.
        return constraint

    @functools.cached_property
    def _index(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        ends = sorted(end for end in self._tokenizer.end_tokens if end < self._vocabulary)
        if not ends:
            raise RequestError("a schema, regex or grammar needs a vocabulary with an end token")
        self._take_memory(_INDEX_BYTES_PER_TOKEN * self._vocabulary, "a grammar's index of tokens")
        speller = _Speller(self._tokenizer, self._vocabulary, ends)
        return LLTokenizer(TokenizerWrapper(speller), eos_token=ends)


class _Speller:
    """A tokenizer as llguidance wants it: the tokens of a text spell exactly its bytes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = tokenizer.pieces(vocabulary)
        self.eos_token_id = ends[0]
        self.special_token_ids = sorted({*ends, *tokenizer.control_tokens})
        self._bytes = {x[0]: token for token, x in enumerate(self.tokens) if len(x) == 1}

    def __call__(self, data: bytes) -> list[int]:
        # SentencePiece puts a space before a text, so that goes to a newline which is dropped.
        lead = "\n" if self._tokenizer.adds_space else ""
        with suppress(RequestError, IndexError):
            tokens = self._tokenizer.encode(lead + data.decode(), add_special=False)
            spelled = b"".join(self.tokens[token] for token in tokens)
            while len(spelled) > len(data):
                spelled = spelled[len(self.tokens[tokens.pop(0)]) :]
            if spelled == data:
                return tokens
        # The tokenizer normalises this text, or merges it with the lead.
        return [self._bytes[byte] for byte in data if byte in self._bytes]


def _tidied(error: str, keeps_line: bool) -> str:
    """llguidance's message on one line, without the Lark that it quotes."""
    error = re.sub(r"(?m)^( +\d+ \|.*| +\^+|<non-verbose/>)$|\. Enable '.*", "", error)
    error = re.sub(r"^(?:at )?(\d+)\(\d+\): ", r"line \1: " if keeps_line else "", error)
    error = error.replace("NoExtensionBias", "no text that this model can write matches it")
    return " ".join(error.removeprefix("failed to compile JSON schema: ").split())[:400]
