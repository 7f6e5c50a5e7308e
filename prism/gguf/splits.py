"""The names of a model's files when it is split, as in `model-00001-of-00003.gguf`."""

import re

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    """Every part of the model that the file `name` belongs to, in order."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)] or [name]
