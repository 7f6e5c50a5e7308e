"""How each family of BPE vocabularies cuts text into words, by its `tokenizer.ggml.pre` name.

The patterns are those of the models' original tokenizers, in Oniguruma's syntax.
"""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prism.errors import ModelError, PrismWarning

if TYPE_CHECKING:
    from tokenizers.pre_tokenizers import PreTokenizer


@dataclass(frozen=True)
class Split:
    """Each pattern in turn cuts every piece so far into its matches and the text between them."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is itself a token skips the merges.
    composes: bool = False  # Text is first normalised to NFC.
    adds_bos: bool = False  # What holds if the file does not say.
    drops_missing_bytes: bool = False  # A byte that has no token is left out of the text.

    def splitter(self) -> "PreTokenizer":
        """Cuts text into words, and spells their bytes as the vocabulary does."""
        from tokenizers import Regex, pre_tokenizers

        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_WORD}|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_CONTRACTION}?|{_THREE_DIGITS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_THOUSANDS = rf"{_THREE_DIGITS}(?=(?:{_DIGIT}{{3}})*(?!{_DIGIT}))|{_DIGIT}{{1,2}}"
_TEKKEN_THOUSANDS = rf"{_CASED_WORD}|{_THOUSANDS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_WORD}|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_SEED_CODER = rf"{_WORD}|{_DIGIT}|{_SYMBOLS}|{_SPACES}"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]+", "[0-9]{3}")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"(?<!\s)\s+$",  # The look-behind changes no match, and keeps the search linear.
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_LLAMA3 = Split((_GPT4,), takes_whole_words=True, adds_bos=True)
_FAMILIES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Split(_FALCON, drops_missing_bytes=True),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling": Split((_GPT2,)),
    "roberta-bpe": Split((_GPT2,), adds_bos=True),
    "mpt olmo": Split((_GPT2,), composes=True),
    "smollm": Split((_DIGIT, _GPT2), drops_missing_bytes=True),
    "starcoder refact codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "command-r": Split((_DIGIT, _GPT2), composes=True),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": _LLAMA3,
    "smaug-bpe glm4 glm5": replace(_LLAMA3, adds_bos=False),
    "dbrx chatglm-bpe": Split((_GPT4,)),
    "minicpm5": Split((_THREE_DIGITS, _GPT4), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen f2llmv2": Split((_QWEN2,), composes=True),
    "qwen35": Split((_QWEN35,), composes=True),
    "stablelm2 megrez kormo hunyuan solar-open grok-2": Split((_QWEN2,)),
    "seed-coder": Split((_SEED_CODER,)),
    "tekken pixtral": Split((_TEKKEN,), takes_whole_words=True, adds_bos=True),
    "tekken-num3": Split((_TEKKEN_THOUSANDS,), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4": Split((_GPT4O,), takes_whole_words=True),
    "kanana2 minimax-m2": Split((_GPT4O,)),
    "deepseek-llm": Split(_DEEPSEEK_LLM),
    "deepseek-coder": Split(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": Split(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
    "viking": Split((_BLOOM, _DIGIT)),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}


def find_split(name: str) -> Split:
    """The split of a given name. Old files give none."""
    if not name:
        warnings.warn(
            "the file does not say how to split text (tokenizer.ggml.pre), so quality may drop: "
            "convert the model again to fix this",
            PrismWarning,
            stacklevel=1,
        )
        return SPLITS["default"]
    if name not in SPLITS:
        raise ModelError(f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported")
    return SPLITS[name]
