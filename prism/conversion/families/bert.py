"""BERT as an embedding model: the encoder, without the heads that it was trained with."""

from dataclasses import replace

from gguf import GGUFWriter

from prism.conversion.checkpoint import require, size
from prism.conversion.recipe import Recipe, Rule, write_layers, write_sizes
from prism.gguf import Metadata


def bert(config: Metadata, writer: GGUFWriter) -> Recipe:
    require(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    vocabulary, context = size(config, "vocab_size"), size(config, "max_position_embeddings")
    width, hidden = size(config, "hidden_size"), size(config, "intermediate_size")
    token_types = size(config, "type_vocab_size", 2)
    write_sizes(writer, vocabulary, context, width, hidden, size(config, "num_attention_heads"))
    writer.add_layer_norm_eps(config.real("layer_norm_eps", 1e-12))
    writer.add_token_type_count(token_types)
    writer.add_causal_attention(False)

    layer = [
        Rule("attention.self.query", "attn_q", (width, width)),
        Rule("attention.self.key", "attn_k", (width, width)),
        Rule("attention.self.value", "attn_v", (width, width)),
        Rule("attention.output.dense", "attn_output", (width, width)),
        Rule("attention.output.LayerNorm", "attn_output_norm", (width,)),
        Rule("intermediate.dense", "ffn_up", (hidden, width)),
        Rule("output.dense", "ffn_down", (width, hidden)),
        Rule("output.LayerNorm", "layer_output_norm", (width,)),
    ]
    layer = [replace(rule, biased=True) for rule in layer]
    rules = [
        Rule("embeddings.word_embeddings", "token_embd", (vocabulary, width)),
        Rule("embeddings.position_embeddings", "position_embd", (context, width)),
        Rule("embeddings.token_type_embeddings", "token_types", (token_types, width)),
        Rule("embeddings.LayerNorm", "token_embd_norm", (width,), biased=True),
        *write_layers(writer, config, "num_hidden_layers", "encoder.layer", layer),
    ]
    return Recipe(vocabulary, rules, ignored=("embeddings.position_ids", "pooler.*", "cls.*"))
