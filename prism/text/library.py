"""Run a model of the `tokenizers` library."""

from typing import TYPE_CHECKING

from prism.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import models, normalizers, pre_tokenizers

# A model's entry for `Vocabulary.missing`. No space reaches a model, so no text can spell it.
MISSING = " missing"


class Pipeline:
    """Normalises text, cuts it into words, and gives those to a model."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        normalizer: "normalizers.Normalizer | None",
        splitter: "pre_tokenizers.PreTokenizer | None",
        model: "models.Model",
    ) -> None:
        from tokenizers import Tokenizer

        self._vocabulary = vocabulary
        self._tokenizer = Tokenizer(model)
        self._tokenizer.normalizer = normalizer
        self._tokenizer.pre_tokenizer = splitter

    def encode(self, text: str) -> list[int]:
        # Only the call for a batch lets go of the GIL, which other requests' steps need.
        tokenizer, is_long = self._tokenizer, len(text) > 1 << 14
        encoding = tokenizer.encode_batch([text])[0] if is_long else tokenizer.encode(text)
        return self._vocabulary.replace_missing(
            encoding.ids, lambda index: text[slice(*encoding.offsets[index])]
        )
