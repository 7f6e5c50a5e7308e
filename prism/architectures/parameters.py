"""A model file as an architecture sees it: settings, and weights with their shapes checked."""

from dataclasses import replace
from itertools import dropwhile

import numpy as np

from prism.errors import ModelError
from prism.formats.fields import Floats
from prism.gguf import GgufFile, TensorInfo
from prism.graph import Tensor, ops

# These do not reach the logits: scales for 8-bit float activations and caches, and a ranking head.
_WITHOUT_EFFECT = (".input_scale", ".k_scale", ".v_scale", "cls.output.weight", "cls.output.bias")
# No real setting lies outside this range, and within it their products stay finite.
_LEAST, _MOST = 1e-20, 1e20

ALL = slice(None)


class Parameters:
    """Notes which tensors were asked for, so that a file with any others can be refused."""

    def __init__(self, file: GgufFile) -> None:
        self.metadata = file.metadata
        self.architecture = file.metadata.text("general.architecture")
        self._tensors: dict[str, TensorInfo] = {}
        self._unused: set[str] = set()
        self._matrices: dict[tuple[str, int | None, int | None], Tensor] = {}
        self.include(file)

    def include(self, file: GgufFile) -> None:
        self._tensors.update(file.tensors)
        self._unused.update(name for name in file.tensors if not name.endswith(_WITHOUT_EFFECT))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def count(self, name: str, default: int | None = None, layer: int = 0) -> int:
        """A positive whole setting. Files use 0 for one that is not set."""
        if default is None and self.key(name) not in self.metadata:
            self.metadata.integer(self.key(name))  # It raises.
        value = self.whole(name, layer) or default or 0
        if value <= 0:
            raise ModelError(f"{self.key(name)} is {value}, but must be positive")
        return value

    def whole(self, name: str, layer: int = 0) -> int:
        """A whole number or a flag, which may be an array with one for each layer. 0 if absent."""
        key = self.key(name)
        value = self.metadata.get(key)
        if isinstance(value, np.ndarray) and value.dtype.kind in "iub":
            if layer >= len(value):
                raise ModelError(f"{key} has {len(value)} values, and none for layer {layer}")
            number = int(value[layer])
        else:
            number = int(value) if isinstance(value, bool) else self.metadata.integer(key, 0)
        if number < 0:
            raise ModelError(f"{key} is {number}, but cannot be negative")
        return number

    def real(self, name: str, default: float | None = None) -> float:
        """A setting that is not negative. With a default, 0 means that it is not set."""
        key = self.key(name)
        value = (
            self.metadata.real(key) if default is None else self.metadata.real(key, 0) or default
        )
        if value and not _LEAST <= value <= _MOST:
            raise ModelError(f"{key} is {value:g}, but must be from {_LEAST} to {_MOST}")
        return value

    def require(self, name: str, *allowed: float) -> None:
        """Refuse a setting that is not applied, unless it is absent or has no effect."""
        if (value := self.metadata.real(self.key(name), allowed[0])) not in allowed:
            raise ModelError(f"{self.key(name)} is {value:g}, which prism does not apply")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def matrix(self, name: str, *shape: int, part: slice = ALL) -> Tensor:
        """Rows of a weight, or of each expert's. Asking twice gives one tensor, held once."""
        info = self._take(name, shape)
        data = info.data[..., part, :]
        weight = Tensor((*data.shape[:-1], shape[-1]), info.format, name, data=data)
        return self._matrices.setdefault((name, part.start, part.stop), weight)

    def values(self, name: str, *shape: int) -> Floats:
        info = self._take(name, shape)
        with np.errstate(all="ignore"):  # A NaN is refused when it reaches a result.
            return info.format.decode(info.data)

    def vector(self, name: str, width: int, part: slice = ALL) -> Tensor:
        return ops.constant(self.values(name, width)[part], name)

    def skip(self, prefix: str) -> None:
        """Declare that the tensors whose names start so have no effect on the results."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def refuse_unused(self) -> None:
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" and {len(others)} more" if others else ""
            raise ModelError(
                f"prism's {self.architecture} does not apply the tensor {first!r}{more}, "
                "so its results would be wrong"
            )

    def _find(self, name: str) -> TensorInfo:
        if name not in self._tensors:
            raise ModelError(f"the file lacks the tensor {name!r}")
        return self._tensors[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info = self._find(name)
        if _trimmed(info.shape) != _trimmed(shape) or 0 in shape:
            raise ModelError(
                f"tensor {name!r} has shape {list(info.shape)}, but the settings need {list(shape)}"
            )
        self._unused.discard(name)
        return replace(info, shape=shape, data=info.data.reshape(*shape[:-1], -1))


def _trimmed(shape: tuple[int, ...]) -> list[int]:
    """Writers disagree on whether to store leading axes of size 1."""
    return list(dropwhile(lambda size: size == 1, shape))
