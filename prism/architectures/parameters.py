"""A model file as an architecture sees it: settings, and weights with their shapes checked."""

import numpy as np

from prism.errors import ModelError
from prism.formats.fields import Floats
from prism.gguf import GgufFile, TensorInfo
from prism.graph import Tensor, ops

# These do not reach the logits: scales for 8-bit float activations and caches, and a ranking head.
_WITHOUT_EFFECT = (".input_scale", ".k_scale", ".v_scale", "cls.output.weight")
# No real setting lies outside this range, and within it their products stay finite.
_LEAST, _MOST = 1e-20, 1e20

ALL = slice(None)


class Parameters:
    """Notes which tensors were asked for, so that a file with any others can be refused."""

    def __init__(self, file: GgufFile) -> None:
        self.metadata = file.metadata
        self.architecture = file.metadata.text("general.architecture")
        self._tensors = file.tensors
        self._unused = {name for name in file.tensors if not name.endswith(_WITHOUT_EFFECT)}
        self._matrices: dict[tuple[str, int | None], Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def count(self, name: str, default: int | None = None) -> int:
        """A positive whole setting. Files use 0 for one that is not set."""
        key = self.key(name)
        value = self.metadata.get(key)
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
            if value.min() != value.max():
                raise ModelError(f"{key} differs by layer, which {self.architecture} cannot run")
            value = int(value[0])
        else:
            value = self.metadata.integer(key) if default is None else self.metadata.integer(key, 0)
        value = value or default or 0
        if value <= 0:
            raise ModelError(f"{key} is {value}, but must be positive")
        return value

    def real(self, name: str, default: float | None = None) -> float:
        """A setting that is not negative. With a default, 0 means that it is not set."""
        key = self.key(name)
        value = (
            self.metadata.real(key) if default is None else self.metadata.real(key, 0) or default
        )
        if value and not _LEAST <= value <= _MOST:
            raise ModelError(f"{key} is {value:g}, but must be from {_LEAST} to {_MOST}")
        return value

    def rows(self, name: str) -> int:
        return self._find(name).shape[0]

    def matrix(self, name: str, rows: int, columns: int, part: slice = ALL) -> Tensor:
        """Rows of a weight, in its type. Asking twice gives one tensor, so it is held once."""
        info = self._take(name, (rows, columns))
        data = info.data[part]
        weight = Tensor((len(data), columns), info.format, name, data=data)
        return self._matrices.setdefault((name, part.start), weight)

    def values(self, name: str, count: int) -> Floats:
        info = self._take(name, (count,))
        return info.format.decode(info.data)

    def vector(self, name: str, width: int, part: slice = ALL) -> Tensor:
        return ops.constant(self.values(name, width)[part], name)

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
        if info.shape != shape or 0 in shape:
            raise ModelError(
                f"tensor {name!r} has shape {list(info.shape)}, but the settings need {list(shape)}"
            )
        self._unused.discard(name)
        return info
