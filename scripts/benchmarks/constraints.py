"""The time that a schema, regex or grammar adds to each token."""

import json
from pathlib import Path
from time import perf_counter

import numpy as np

import prism
from prism.engine.constraints import Grammars
from prism.text import answer_grammar

STORY = "Once upon a time there was a small village by the sea, and everyone knew everyone. " * 4
RECORD = json.dumps({"name": "Ada", "story": STORY, "ages": [36, 7, 120], "known": True})
FIELDS = {"name": "string", "story": "string", "ages": "array", "known": "boolean"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in FIELDS.items()}, "type": "object"}
CASES = {
    "schema": (SCHEMA, None, None, RECORD),
    "maxLength 400": ({"type": "string", "maxLength": 400}, None, None, json.dumps(STORY)),
    "maxLength 90": ({"type": "string", "maxLength": 90}, None, None, json.dumps(STORY[:85])),
    "regex": (None, "[A-Za-z ,.]+", None, STORY),
    "GBNF": (None, None, 'root ::= "- " [^\\n]+', f"- {STORY}"),
    "recursive GBNF": (None, None, 'root ::= ([^()] | "(" root ")")*', STORY),
}


def constraints(vocabulary: Path) -> None:
    """Time masking, accepting and drafting, with the tokenizer of any GGUF file."""
    tokenizer = prism.load_tokenizer(vocabulary)
    grammars = Grammars(tokenizer, len(tokenizer))
    for name, (*options, text) in CASES.items():
        tokens = tokenizer.encode(text, add_special=False)
        logits = np.zeros(len(tokenizer), np.float32)
        start = perf_counter()
        constraint = grammars.start(answer_grammar(*options))
        started = perf_counter()
        for token in tokens:
            constraint.mask(logits)
            constraint.accept(token)
            constraint.forced()
        each = (perf_counter() - started) / len(tokens)
        print(f"{name}: {(started - start) * 1e3:.1f} ms to start, {each * 1e6:.0f} µs a token")
