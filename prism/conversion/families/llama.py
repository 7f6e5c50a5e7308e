"""The layout that Llama began, and the families that vary it a little."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gguf import GGUFWriter
from numpy.typing import NDArray

from prism.conversion.checkpoint import require, size
from prism.conversion.recipe import Recipe, Rule, write_layers, write_sizes
from prism.conversion.rope import write_rope
from prism.gguf import Metadata

_QKV = ("attn_q", "attn_k", "attn_v")
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


def llama(config: Metadata, writer: GGUFWriter) -> Recipe:
    biased: list[str] = []
    if config.flag("attention_bias", False):
        biased += [*_QKV, "attn_output"]
    if config.flag("mlp_bias", False):
        biased += ["ffn_gate", "ffn_up", "ffn_down"]
    return decoder(config, writer, biased=biased, pairs_neighbours=True)


def mistral(config: Metadata, writer: GGUFWriter) -> Recipe:
    return decoder(config, writer, pairs_neighbours=True, windowed=True)


def qwen2(config: Metadata, writer: GGUFWriter) -> Recipe:
    return decoder(config, writer, biased=_QKV, windowed=config.flag("use_sliding_window", False))


def qwen3(config: Metadata, writer: GGUFWriter) -> Recipe:
    windowed = config.flag("use_sliding_window", False)
    return decoder(config, writer, head_norms=True, windowed=windowed)


def decoder(
    config: Metadata,
    writer: GGUFWriter,
    activation: str = "silu",
    biased: Collection[str] = (),
    norms: Mapping[str, str] = _NORMS,
    head_norms: bool = False,
    pairs_neighbours: bool = False,
    windowed: bool = False,
) -> Recipe:
    require(config, hidden_act=activation, hidden_activation=activation)
    require(config, is_causal=True, use_bidirectional_attention=False)
    vocabulary = size(config, "vocab_size")
    width, hidden = size(config, "hidden_size"), size(config, "intermediate_size")
    heads = size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", heads)
    head = size(config, "head_dim", width // heads)
    context = size(config, "max_position_embeddings")
    if windowed:
        # These architectures have no window in GGUF. Within its length, a window changes nothing.
        context = min(context, size(config, "sliding_window", context))

    write_sizes(writer, vocabulary, context, width, hidden, heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.real("rms_norm_eps", 1e-6))
    computed = write_rope(config, writer, head)

    reorder = partial(_interleave_halves, head=head) if pairs_neighbours else None
    layer = [
        *(Rule(source, target, (width,)) for source, target in norms.items()),
        Rule("self_attn.q_proj", "attn_q", (heads * head, width), reorder),
        Rule("self_attn.k_proj", "attn_k", (kv_heads * head, width), reorder),
        Rule("self_attn.v_proj", "attn_v", (kv_heads * head, width)),
        Rule("self_attn.o_proj", "attn_output", (width, heads * head)),
        Rule("mlp.gate_proj", "ffn_gate", (hidden, width)),
        Rule("mlp.up_proj", "ffn_up", (hidden, width)),
        Rule("mlp.down_proj", "ffn_down", (width, hidden)),
    ]
    if head_norms:
        layer += [Rule(f"self_attn.{x}_norm", f"attn_{x}_norm", (head,)) for x in "qk"]
    layer = [replace(rule, biased=rule.target in biased) for rule in layer]
    tied = config.flag("tie_word_embeddings", False)
    rules = [
        Rule("embed_tokens", "token_embd", (vocabulary, width)),
        *write_layers(writer, config, "num_hidden_layers", "layers", layer),
        Rule("norm", "output_norm", (width,)),
        Rule("lm_head", "output", (vocabulary, width), optional=tied),
    ]
    return Recipe(vocabulary, rules, computed, ignored=("*.rotary_emb.inv_freq",))


def _interleave_halves(rows: NDArray[Any], head: int) -> NDArray[Any]:
    """Checkpoints rotate row i of a head with row i + head / 2. GGUF's llama rotates neighbours."""
    halves = rows.reshape(len(rows) // head, 2, head // 2, -1)
    return halves.swapaxes(1, 2).reshape(rows.shape)
