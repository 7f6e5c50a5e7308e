"""`prism inspect`"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from itertools import islice
from typing import Any

import prism
from prism.cli.loading import CacheBits, Context, Source
from prism.cli.output import AsJson, size, write, write_json, write_table
from prism.cli.progress import StageDisplay

_SHOWN_ITEMS, _SHOWN_CHARACTERS = 4, 80


def inspect(
    source: Source, context: Context = 0, cache_bits: CacheBits = 16, as_json: AsJson = False
) -> None:
    """Show a model's metadata and tensors, and the memory that it needs."""
    with StageDisplay() as progress:
        found = prism.inspect(
            source.name, context=context or None, cache_bits=cache_bits, progress=progress
        )
    if as_json:
        write_json(asdict(found))
        return
    write_table(((key, _brief(value)) for key, value in found.metadata.items()), "Key", "Value")
    write("\n")
    tensors = [(x.name, x.type, list(x.shape), size(x.nbytes)) for x in found.tensors]
    write_table(tensors, "Tensor", "Type", "Shape", ">Size")
    write("\n")
    write_table(_summary(found))


def _summary(found: "prism.Inspection") -> list[tuple[str, object]]:
    types = Counter(x.type for x in found.tensors).most_common()
    rows: list[tuple[str, object]] = [
        ("File", found.path),
        ("Size", size(found.nbytes)),
        ("Parameters", f"{sum(math.prod(x.shape) for x in found.tensors):,}"),
        ("Tensors", ", ".join(f"{count} {type}" for type, count in types) or "none"),
    ]
    if not ((plan := found.plan) and (memory := found.memory)):
        return [*rows, ("Cannot run", found.refusal)]
    return [
        *rows,
        ("Memory plan", f"{plan.nodes} nodes, for a step of {plan.step_tokens} tokens"),
        ("  with reuse", size(plan.nbytes)),
        ("  without reuse", size(plan.nbytes_without_reuse)),
        ("Peak memory", f"{size(memory.total)}, for a context of {memory.context} tokens (-c)"),
        ("  weights", size(memory.weights)),
        ("  state", size(memory.state)),
        ("  workspace", size(memory.workspace)),
        ("  runtime", size(memory.runtime)),
    ]


def _brief(value: Any) -> str:
    match value:
        case str():
            return repr(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS)
        case float():
            return f"{value:.7g}"
        case Collection():
            rest = [f"... {len(value):,} in all"] if len(value) > _SHOWN_ITEMS else []
            return f"[{', '.join([*map(_brief, islice(value, _SHOWN_ITEMS)), *rest])}]"
    return str(value)
