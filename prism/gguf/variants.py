"""Tells the models in a repository apart by the names of their files."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from prism.gguf.splits import model_stem, part_names

_PREFERRED = ("Q4_K_M", "Q8_0")
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[A-Z]{0,2}Q\d(?:_[A-Z0-9]{1,3})+|(?:B?FP?(?:16|32)|MXFP4|NVFP4))"
    r"(?![A-Z0-9])"
)
# A vision projector, or a module that drafts tokens. Whole models may have "MTP" later in a name.
_SIDECAR = re.compile(r"(?i)mmproj|(^|/)mtp-[^/]*$")


def gguf_variants(files: Iterable[str]) -> dict[str, list[str]]:
    """The files of each model, by its quantisation, or by its name where that is not enough."""
    models = {model_stem(file): part_names(file) for file in sorted(files) if _is_model(file)}
    labels = {stem: _quantization(stem) or stem for stem in models}
    uses = Counter(labels.values())
    return {label if uses[label] == 1 else stem: models[stem] for stem, label in labels.items()}


def default_variant(labels: Collection[str]) -> str | None:
    """The one to take when the user names none, if there is a clear choice."""
    candidates = labels if len(labels) == 1 else (label for label in _PREFERRED if label in labels)
    return next(iter(candidates), None)


def _quantization(stem: str) -> str | None:
    found = _QUANTIZATION.findall(stem.upper())
    return found[-1] if found else None


def _is_model(file: str) -> bool:
    # Some models say in their name that they were made with an importance matrix.
    is_importance_matrix = "imatrix" in file.lower() and not _quantization(file)
    return file.endswith(".gguf") and not _SIDECAR.search(file) and not is_importance_matrix
