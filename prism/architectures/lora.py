"""LoRA adapters. A weight W stays as it is stored, and a branch beside it adds scale * B A x."""

from dataclasses import dataclass

from prism.architectures.parameters import Parameters
from prism.errors import ModelError
from prism.gguf import GgufFile
from prism.graph import Tensor, ops

_MAX_FACTOR = 1e20


@dataclass(frozen=True)
class Adapter:
    """By default, no weight is adapted."""

    parameters: Parameters | None = None
    scale: float = 1.0
    alpha: float = 0.0

    def adapt_product(self, y: Tensor, weight: str, x: Tensor, rows: int, part: slice) -> Tensor:
        """`y` is x by `part` of a weight's rows."""
        if not (parameters := self._holding(weight)):
            return y
        rank = parameters.shape(f"{weight}.lora_b")[-1]
        low = ops.matmul(x, parameters.matrix(f"{weight}.lora_a", rank, x.width))
        b = parameters.matrix(f"{weight}.lora_b", rows, rank, part=part)
        return ops.add(y, ops.matmul(self._scaled(low), b))

    def adapt_experts(
        self, y: Tensor, weight: Tensor, x: Tensor, choices: Tensor, rows: int, part: slice
    ) -> Tensor:
        """`y` is x by `part` of each chosen expert's rows. Every expert has its own A and B."""
        if not (parameters := self._holding(weight.name)):
            return y
        experts, rank = weight.shape[0], parameters.shape(f"{weight.name}.lora_b")[-1]
        a = parameters.matrix(f"{weight.name}.lora_a", experts, rank, x.width)
        b = parameters.matrix(f"{weight.name}.lora_b", experts, rows, rank, part=part)
        low = ops.expert_matmul(x, a, choices)
        return ops.add(y, ops.expert_matmul(self._scaled(low), b, choices))

    def adapt_rows(self, y: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """`y` is the rows of a table that `ids` name. A is stored with a row for each id too."""
        if not (parameters := self._holding(table.name)):
            return y
        rank = parameters.shape(f"{table.name}.lora_b")[-1]
        low = ops.lookup(ids, parameters.matrix(f"{table.name}.lora_a", table.shape[0], rank))
        b = parameters.matrix(f"{table.name}.lora_b", y.width, rank)
        return ops.add(y, ops.matmul(self._scaled(low), b))

    def _holding(self, weight: str) -> Parameters | None:
        parameters = self.parameters
        return parameters if parameters and f"{weight}.lora_a" in parameters else None

    def _scaled(self, low: Tensor) -> Tensor:
        return ops.scale(low, self.scale * (self.alpha / low.width if self.alpha else 1))


NO_ADAPTER = Adapter()


def read_adapter(file: GgufFile, parameters: Parameters, scale: float = 1.0) -> Adapter:
    """The adapter's tensors join `parameters`, whose `refuse_unused` then covers them too."""
    metadata = file.metadata
    expected = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "general.architecture": parameters.architecture,
    }
    for key, value in expected.items():
        if (found := metadata.text(key, "")) != value:
            raise ModelError(
                f"{file.path} is not a LoRA adapter for this model: "
                f"its {key} is {found!r}, not {value!r}"
            )
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError("adapters that start at adapter.alora.invocation_tokens are not supported")
    alpha = metadata.real("adapter.lora.alpha", 0)
    if not abs(alpha * scale) <= _MAX_FACTOR:
        raise ModelError(f"an adapter's alpha of {alpha:g} and scale of {scale:g} are too large")
    if not file.tensors:
        raise ModelError(f"the adapter {file.path} holds no tensors")
    if "token_embd.weight.lora_a" in file.tensors and "output.weight" not in parameters:
        raise ModelError(
            "the adapter changes 'token_embd.weight', which in this model is also its head, "
            "and does not say whether the head changes too"
        )
    for name in file.tensors:
        if not name.endswith((".lora_a", ".lora_b")):
            raise ModelError(f"the adapter holds {name!r}, which prism does not apply")
    parameters.include(file)
    return Adapter(parameters, scale, alpha)
