"""A real model whose next token depends only on its last, so that it recites scripts."""

import numpy as np

from tests.text.vocabulary import CHATML, NORMAL, spell, tiny_vocabulary, with_tokens
from tests.tiny import tiny_model, write_model

MARKUP = '<img src=x onerror="document.title=1">'
SCRIPTS = {
    "thought": ["<thi", "nk>\nLet me", " see.</th", "ink>\n\n", MARKUP, " is `<b>`, é\u2028."],
    "calls": [
        "<tool_",
        'call>\n{"name": "weather", "argu',
        'ments": {"city": "Tromsø"}}\n</tool_call',
        '>\n<tool_call>\n{"name": "wea',
        'ther", "arguments": {"city": "Lima"}}\n</tool_call>',
    ],
}
ANSWER = MARKUP + " is `<b>`, é\u2028."
_PIECES = [piece for script in SCRIPTS.values() for piece in script]
_FIRST, _END, _WIDTH = 320, 319, 352


def choose(script):
    """The `logit_bias` that makes it recite this script, and not the first."""
    return {str(_FIRST + _PIECES.index(SCRIPTS[script][0])): 10}


def write_scripted(path):
    size = _FIRST + len(_PIECES)
    metadata, tensors = tiny_model(layers=1, width=_WIDTH, head_width=16, vocabulary=size)
    metadata |= with_tokens(tiny_vocabulary(), NORMAL, *(spell(x.encode()) for x in _PIECES))
    metadata["tokenizer.chat_template"] = "{# <think> #}" + CHATML
    metadata["general.sampling.temp"] = 0.0
    logits = np.zeros((size, _WIDTH))
    for rank, script in enumerate(SCRIPTS.values()):
        tokens = [ord("\n"), *(_FIRST + _PIECES.index(piece) for piece in script), _END]
        logits[tokens[1:], tokens[:-1]] = 30 - rank
    tensors |= {
        "token_embd.weight": np.eye(size, _WIDTH),
        "blk.0.attn_output.weight": np.zeros((_WIDTH, 64)),
        "blk.0.ffn_down.weight": np.zeros((_WIDTH, 96)),
        "output_norm.weight": np.full(_WIDTH, _WIDTH**-0.5),
        "output.weight": logits,
    }
    return write_model(path, metadata, tensors)
