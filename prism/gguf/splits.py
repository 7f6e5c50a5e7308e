"""The names of a model's files when it is split, as in `model-00001-of-00003.gguf`."""

import re

_ENDING = re.compile(r"(-\d{5}-of-(?P<count>\d{5}))?\.gguf$")


def model_stem(name: str) -> str:
    """What the names of all parts share."""
    return _ENDING.sub("", name)


def part_names(name: str) -> list[str]:
    """Every part of the model that the file `name` belongs to, in order."""
    ending = _ENDING.search(name)
    count = int(ending["count"] or 0) if ending else 0
    parts = [f"{model_stem(name)}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    return parts or [name]
