"""The model families that can be converted.

A family is a function that writes a config's settings as GGUF metadata and returns the recipe for
its tensors.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from gguf import GGUFWriter
from numpy.typing import NDArray

from prism.conversion.checkpoint import require, unsupported
from prism.conversion.recipe import Recipe, Rule, Transform
from prism.conversion.rope import write_rope
from prism.errors import ModelError
from prism.gguf import Metadata

_QKV = ("attn_q", "attn_k", "attn_v")


def llama(config: Metadata, writer: GGUFWriter) -> Recipe:
    biased: list[str] = []
    if config.flag("attention_bias", False):
        biased += [*_QKV, "attn_output"]
    if config.flag("mlp_bias", False):
        biased += ["ffn_gate", "ffn_up", "ffn_down"]
    return _decoder(config, writer, biased=biased, pairs_neighbours=True)


def mistral(config: Metadata, writer: GGUFWriter) -> Recipe:
    return _decoder(config, writer, pairs_neighbours=True, windowed=True)


def qwen2(config: Metadata, writer: GGUFWriter) -> Recipe:
    return _decoder(config, writer, biased=_QKV, windowed=config.flag("use_sliding_window", False))


def qwen3(config: Metadata, writer: GGUFWriter) -> Recipe:
    windowed = config.flag("use_sliding_window", False)
    return _decoder(config, writer, head_norms=True, windowed=windowed)


_FAMILIES: dict[str, tuple[str, Callable[[Metadata, GGUFWriter], Recipe]]] = {
    "LlamaForCausalLM": ("llama", llama),
    "MistralForCausalLM": ("llama", mistral),
    "Qwen2ForCausalLM": ("qwen2", qwen2),
    "Qwen3ForCausalLM": ("qwen3", qwen3),
}


def plan_conversion(config: Metadata) -> tuple[GGUFWriter, Recipe]:
    """A writer that holds the model's settings, and the recipe for its tensors."""
    kind = " ".join(config.texts("architectures"))
    if kind not in _FAMILIES:
        raise unsupported(f"{kind!r} checkpoints, only {', '.join(_FAMILIES)}")
    if "quantization_config" in config:
        raise unsupported("a checkpoint that is already quantised")
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        raise unsupported("a checkpoint that brings its own model code")
    architecture, family = _FAMILIES[kind]
    writer = GGUFWriter(None, architecture)
    return writer, family(config, writer)


def _decoder(
    config: Metadata,
    writer: GGUFWriter,
    biased: Collection[str] = (),
    head_norms: bool = False,
    pairs_neighbours: bool = False,
    windowed: bool = False,
) -> Recipe:
    """The layout that Llama began and the other families vary."""
    require(config, hidden_act="silu", is_causal=True, use_bidirectional_attention=False)
    layers = _size(config, "num_hidden_layers", most=1 << 12)
    vocabulary = _size(config, "vocab_size")
    width, hidden = _size(config, "hidden_size"), _size(config, "intermediate_size")
    heads = _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    head = _size(config, "head_dim", width // heads)
    context = _size(config, "max_position_embeddings")
    if windowed:
        # These architectures have no window in GGUF. Within its length, a window changes nothing.
        context = min(context, _size(config, "sliding_window", context))

    writer.add_block_count(layers)
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.real("rms_norm_eps", 1e-6))
    computed = write_rope(config, writer, head)

    reorder = partial(_interleave_halves, head=head) if pairs_neighbours else None
    modules: list[tuple[str, str, tuple[int, ...], Transform | None]] = [
        ("input_layernorm", "attn_norm", (width,), None),
        ("self_attn.q_proj", "attn_q", (heads * head, width), reorder),
        ("self_attn.k_proj", "attn_k", (kv_heads * head, width), reorder),
        ("self_attn.v_proj", "attn_v", (kv_heads * head, width), None),
        ("self_attn.o_proj", "attn_output", (width, heads * head), None),
        ("post_attention_layernorm", "ffn_norm", (width,), None),
        ("mlp.gate_proj", "ffn_gate", (hidden, width), None),
        ("mlp.up_proj", "ffn_up", (hidden, width), None),
        ("mlp.down_proj", "ffn_down", (width, hidden), None),
    ]
    if head_norms:
        modules += [(f"self_attn.{x}_norm", f"attn_{x}_norm", (head,), None) for x in "qk"]

    rules = [Rule("model.embed_tokens.weight", "token_embd.weight", (vocabulary, width))]
    for layer in range(layers):
        for module, name, shape, transform in modules:
            source, target = f"model.layers.{layer}.{module}", f"blk.{layer}.{name}"
            rules.append(Rule(f"{source}.weight", f"{target}.weight", shape, transform))
            if name in biased:
                rules.append(Rule(f"{source}.bias", f"{target}.bias", shape[:1], transform))
    tied = config.flag("tie_word_embeddings", False)
    rules.append(Rule("model.norm.weight", "output_norm.weight", (width,)))
    rules.append(Rule("lm_head.weight", "output.weight", (vocabulary, width), optional=tied))
    return Recipe(vocabulary, rules, computed, ignored=(".rotary_emb.inv_freq",))


def _interleave_halves(rows: NDArray[Any], head: int) -> NDArray[Any]:
    """Checkpoints rotate row i of a head with row i + head / 2. GGUF's llama rotates neighbours."""
    halves = rows.reshape(len(rows) // head, 2, head // 2, -1)
    return halves.swapaxes(1, 2).reshape(rows.shape)


def _size(config: Metadata, key: str, default: int | None = None, most: int = 1 << 31) -> int:
    size = config.integer(key) if default is None else config.integer(key, default)
    if not 0 < size <= most:
        raise ModelError(f"The model's setting {key!r} cannot be {size}.")
    return size
