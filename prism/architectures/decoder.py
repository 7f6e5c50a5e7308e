"""From a file to the graph of a whole language model, or to a refusal."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from prism.architectures.blocks import Inputs, Layer, Outputs
from prism.architectures.families import FAMILIES
from prism.architectures.lora import NO_ADAPTER, read_adapter
from prism.architectures.parameters import Parameters
from prism.architectures.rotation import read_rotation
from prism.errors import ModelError, RequestError
from prism.gguf import GgufFile, Stamp
from prism.graph import Graph, Tensor, ops
from prism.graph.tensor import Rows

MAX_CONTEXT = 1 << 24
STEP_TOKENS = 512
STEP_OUTPUTS = 64
"""A step's limits. Logits are wide: 512 rows of them would take hundreds of megabytes."""
MAX_ENCODER_CONTEXT = 8192
"""An encoder reads a text in one step, so its steps are as long as its context."""
_ENCODERS = ("bert",)


@dataclass(frozen=True)
class Decoder:
    """A graph from token ids. Its first output is logits, if the model generates.

    Its last is every token's final state, if the model embeds. Others do without that output,
    which lets the last layer skip the rows that need no logits.
    """

    graph: Graph
    tokens: Tensor
    output_rows: Tensor | None
    """Names the rows that get logits. An encoder has none."""
    positions: Tensor | None
    """An input too, if the model has learnt positions."""
    vocabulary: int
    context: int
    embedding_width: int | None = None
    """Set if the model embeds."""
    pooling_type: int | None = None
    stamps: tuple[Stamp, ...] = ()
    """Of the files that the graph's weights lie in."""

    @property
    def is_encoder(self) -> bool:
        return self.output_rows is None

    def require_unchanged(self) -> None:
        for stamp in self.stamps:
            stamp.require_unchanged()

    def close(self) -> None:
        """Let go of the file. A graph has cycles, so it would stay mapped until a collection."""
        for leaf in self.graph.leaves:
            leaf.data = None


def build_decoder(
    file: GgufFile,
    context: int | None = None,
    lora: GgufFile | None = None,
    lora_scale: float = 1.0,
    cache_bits: int = 16,
) -> Decoder:
    """`context` is the most positions in a sequence: by default, what the model was trained on."""
    if cache_bits not in (16, 8):
        raise RequestError(f"cache_bits must be 16 or 8, not {cache_bits!r}")
    parameters = Parameters(file)
    family = _find_family(file, parameters)
    is_encoder = parameters.architecture in _ENCODERS
    limit = MAX_ENCODER_CONTEXT if is_encoder else MAX_CONTEXT
    context = context or min(parameters.count("context_length"), limit)
    if context > limit:
        raise ModelError(f"prism runs this model with a context of at most {limit}, not {context}")
    step = max(STEP_TOKENS, context) if is_encoder else STEP_TOKENS
    inputs = Inputs(
        ops.indices("tokens", step),
        ops.indices("positions", step),
        ops.indices("output_rows", STEP_OUTPUTS, Rows.OUTPUTS),
    )
    adapter = read_adapter(lora, parameters, lora_scale) if lora else NO_ADAPTER
    model = Layer(parameters, read_rotation(parameters), inputs, context, adapter, int(cache_bits))
    hidden, logits = family(model)
    parameters.refuse_unused()

    pooling_type = file.metadata.integer(parameters.key("pooling_type"), None)
    embeds = is_encoder or bool(pooling_type)
    graph = Graph(filter(None, [logits, hidden if embeds else None]))
    positions = inputs.positions if inputs.positions in graph.leaves else None
    return Decoder(
        graph,
        inputs.tokens,
        inputs.output_rows if logits else None,
        positions,
        model.vocabulary,
        context,
        hidden.width if embeds else None,
        pooling_type,
        file.stamps + (lora.stamps if lora else ()),
    )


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
    if name not in _ENCODERS and not metadata.flag(parameters.key("attention.causal"), True):
        raise ModelError(f"{name} models whose attention is not causal are not supported")
    for setting in ("attention.max_alibi_bias", "attention.clamp_kqv"):
        parameters.require(setting, 0)
    module, function = FAMILIES[name].split(".")
    family: Callable[[Layer], Outputs] = getattr(import_module(f"{__package__}.{module}"), function)
    return family
