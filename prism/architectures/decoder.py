"""From a file to the graph of a whole language model, or to a refusal."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from prism.architectures.blocks import Inputs, Layer, Outputs
from prism.architectures.families import FAMILIES
from prism.architectures.parameters import Parameters
from prism.architectures.rotation import read_rotation
from prism.errors import ModelError
from prism.gguf import GgufFile
from prism.graph import Graph, Tensor, ops
from prism.graph.tensor import Rows

MAX_CONTEXT = 1 << 24
STEP_TOKENS = 512
STEP_OUTPUTS = 64
"""A step's limits. Logits are wide: 512 rows of them would take hundreds of megabytes."""


@dataclass(frozen=True)
class Decoder:
    """A graph from token ids to the logits of the rows that `output_rows` names."""

    graph: Graph
    tokens: Tensor
    output_rows: Tensor
    positions: Tensor | None
    """An input too, if the model has learnt positions."""
    vocabulary: int
    context: int

    def close(self) -> None:
        """Let go of the file. A graph has cycles, so it would stay mapped until a collection."""
        for leaf in self.graph.leaves:
            leaf.data = None


def build_decoder(file: GgufFile, context: int | None = None) -> Decoder:
    """`context` is the most positions in a sequence: by default, what the model was trained on."""
    parameters = Parameters(file)
    family = _find_family(file, parameters)
    context = context or min(parameters.count("context_length"), MAX_CONTEXT)
    inputs = Inputs(
        ops.indices("tokens", STEP_TOKENS),
        ops.indices("positions", STEP_TOKENS),
        ops.indices("output_rows", STEP_OUTPUTS, Rows.OUTPUTS),
    )
    model = Layer(parameters, read_rotation(parameters), inputs, context)
    _, logits = family(model)
    parameters.refuse_unused()
    assert logits
    graph = Graph([logits])
    positions = inputs.positions if inputs.positions in graph.leaves else None
    return Decoder(graph, inputs.tokens, inputs.output_rows, positions, model.vocabulary, context)


def _find_family(file: GgufFile, parameters: Parameters) -> Callable[[Layer], Outputs]:
    metadata, name = file.metadata, parameters.architecture
    if name == "clip":
        raise ModelError("this file is a vision projector (mmproj), not a language model")
    if metadata.text("general.type", "model") == "adapter":
        raise ModelError("this file is a LoRA adapter, not a model")
    if not file.tensors:
        raise ModelError("this file holds only a vocabulary: it can tokenize, but not generate")
    if name not in FAMILIES:
        raise ModelError(
            f"architecture {name!r} is not supported; prism runs {', '.join(FAMILIES)}"
        )
    if not metadata.flag(parameters.key("attention.causal"), True):
        raise ModelError(f"{name} models whose attention is not causal are not supported")
    module, function = FAMILIES[name].split(".")
    family: Callable[[Layer], Outputs] = getattr(import_module(f"{__package__}.{module}"), function)
    return family
