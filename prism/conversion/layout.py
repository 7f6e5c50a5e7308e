"""The files of a Hugging Face checkpoint that conversion reads."""

import re

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SENTENCEPIECE = "tokenizer.model"
ADDED_TOKENS = "added_tokens.json"
MODULES = "modules.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_SETTINGS = {
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SENTENCEPIECE,
    ADDED_TOKENS,
    MODULES,
}
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja")
_POOLING = re.compile(r"\w*Pooling/config\.json")


def is_settings_file(name: str) -> bool:
    return name in _SETTINGS or bool(_TEMPLATES.fullmatch(name) or _POOLING.fullmatch(name))


def is_checkpoint_file(name: str) -> bool:
    return is_settings_file(name) or name.endswith((".safetensors", WEIGHTS_INDEX))
