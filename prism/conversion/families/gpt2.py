"""GPT-2, whose checkpoints store the matrices of a layer transposed."""

from dataclasses import replace

from gguf import GGUFWriter

from prism.conversion.checkpoint import require, size
from prism.conversion.recipe import Recipe, Rule, write_layers, write_sizes
from prism.gguf import Metadata


def gpt2(config: Metadata, writer: GGUFWriter) -> Recipe:
    require(config, activation_function="gelu_new")
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    vocabulary, context = size(config, "vocab_size"), size(config, "n_positions")
    width = size(config, "n_embd")
    hidden = size(config, "n_inner", 4 * width)
    write_sizes(writer, vocabulary, context, width, hidden, size(config, "n_head"))
    writer.add_layer_norm_eps(config.real("layer_norm_epsilon", 1e-5))

    layer = [
        Rule("ln_1", "attn_norm", (width,)),
        Rule("attn.c_attn", "attn_qkv", (3 * width, width)),
        Rule("attn.c_proj", "attn_output", (width, width)),
        Rule("ln_2", "ffn_norm", (width,)),
        Rule("mlp.c_fc", "ffn_up", (hidden, width)),
        Rule("mlp.c_proj", "ffn_down", (width, hidden)),
    ]
    layer = [replace(rule, biased=True, transposed=True) for rule in layer]
    tied = config.flag("tie_word_embeddings", True)
    rules = [
        Rule("wte", "token_embd", (vocabulary, width)),
        Rule("wpe", "position_embd", (context, width)),
        *write_layers(writer, config, "n_layer", "h", layer),
        Rule("ln_f", "output_norm", (width,), biased=True),
        Rule("lm_head", "output", (vocabulary, width), optional=tied),
    ]
    return Recipe(vocabulary, rules, ignored=("*.attn.bias", "*.attn.masked_bias"))
