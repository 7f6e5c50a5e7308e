"""Tiny vocabularies, as GGUF metadata in plain Python values."""

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_WORDS = (
    " the| and| of| to| is| in| it| you| was| for|user|assistant|system|Hello| world|ing|er|ed|on"
    "|es|or|at|en|re|ar|  |é|12|34"
)


def spell(data: bytes) -> str:
    """Bytes as a byte-level BPE vocabulary writes them."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def tiny_vocabulary() -> dict:
    """Byte-level BPE with 320 tokens and a ChatML template.

    Token n below 256 is byte n. The last three are <|endoftext|>, <|im_start|> and <|im_end|>.
    """
    tokens = [spell(bytes([byte])) for byte in range(256)]
    merges = []
    for word in (spell(word.encode()) for word in _WORDS.split("|")):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    assert len(tokens) == 317, len(tokens)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*tokens, "<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        "tokenizer.ggml.token_type": [NORMAL] * 317 + [CONTROL] * 3,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 317,
        "tokenizer.ggml.eos_token_id": 319,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def with_tokens(metadata: dict, kind: int, *entries: str) -> dict:
    """`metadata` with more tokens at its end."""
    added = {"tokens": entries, "token_type": [kind] * len(entries), "scores": [0.0] * len(entries)}
    columns = {f"tokenizer.ggml.{name}": values for name, values in added.items()}
    return metadata | {
        key: [*metadata[key], *values] for key, values in columns.items() if key in metadata
    }


def sentence_piece_vocabulary(byte_tokens: bool = True) -> dict:
    """A few SentencePiece entries after <unk>, <s> and </s>. Earlier ones merge first."""
    words = ["bc", "ab", "▁a", "▁▁", "▁abc", "▁", "a", "b", "c"]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *words],
        "tokenizer.ggml.token_type": [UNKNOWN, CONTROL, CONTROL, *[NORMAL] * len(words)],
        "tokenizer.ggml.scores": [-float(rank) for rank in range(3 + len(words))],
    }
    entries = [f"<0x{byte:02X}>" for byte in range(256)] if byte_tokens else []
    return with_tokens(metadata, BYTE, *entries)


def configured(metadata: dict, **settings: object) -> dict:
    """`metadata` with some `tokenizer.ggml` keys set. None removes one."""
    merged = metadata | {f"tokenizer.ggml.{name}": value for name, value in settings.items()}
    return {key: value for key, value in merged.items() if value is not None}
