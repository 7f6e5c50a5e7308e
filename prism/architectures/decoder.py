"""From a file to the graph of a whole language model, or to a refusal."""

from dataclasses import dataclass

from prism.architectures import llama, qwen3
from prism.architectures.blocks import Config, Family, Layer
from prism.architectures.parameters import Parameters
from prism.architectures.rope import read_rope
from prism.architectures.rotation import read_rotation
from prism.errors import ModelError
from prism.gguf import GgufFile
from prism.graph import Graph, Tensor, ops
from prism.graph.tensor import Rows

FAMILIES = {"llama": llama.LLAMA, "qwen2": llama.QWEN2, "qwen3": qwen3.QWEN3}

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
    config = _read_config(parameters, family, context)
    model = Layer(parameters, config, read_rotation(parameters))

    tokens = ops.indices("tokens", STEP_TOKENS)
    output_rows = ops.indices("output_rows", STEP_OUTPUTS, Rows.OUTPUTS)
    x = model.embed(tokens, "token_embd")
    for index in range(config.layers):
        x = family.block(x, model.block(index))
    x = model.rms_norm(ops.select(output_rows, x), "output_norm")
    logits = model.linear(x, "output", config.vocabulary, tied_to="token_embd")

    parameters.refuse_unused()
    return Decoder(Graph([logits]), tokens, output_rows, config.vocabulary, context)


def _find_family(file: GgufFile, parameters: Parameters) -> Family:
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
    if metadata.integer(parameters.key("expert_count"), 0):
        raise ModelError(f"{name} models with experts are not supported")
    if not metadata.flag(parameters.key("attention.causal"), True):
        raise ModelError(f"{name} models whose attention is not causal are not supported")
    return FAMILIES[name]


def _read_config(parameters: Parameters, family: Family, context: int) -> Config:
    width, heads = parameters.count("embedding_length"), parameters.count("attention.head_count")
    kv_heads = parameters.count("attention.head_count_kv", heads)
    key_width = parameters.count("attention.key_length", width // heads)
    if heads % kv_heads:
        raise ModelError(f"{heads} heads cannot share {kv_heads} key and value heads")
    if key_width > 4096:
        raise ModelError(f"heads of {key_width} dimensions pass the limit of 4096")
    return Config(
        layers=parameters.count("block_count"),
        width=width,
        feed_forward=parameters.count("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        key_width=key_width,
        value_width=parameters.count("attention.value_length", width // heads),
        norm_eps=parameters.real("attention.layer_norm_rms_epsilon"),
        vocabulary=parameters.rows("token_embd.weight"),
        rope=read_rope(parameters, key_width, context, family.interleaved_rope),
    )
