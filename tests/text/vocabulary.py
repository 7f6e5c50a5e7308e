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
