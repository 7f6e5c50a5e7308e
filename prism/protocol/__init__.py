"""Translates between OpenAI's JSON bodies and calls on a model. It knows nothing of HTTP."""

from prism.protocol.bodies import MAX_BYTES, REFUSALS, TOO_LARGE, Body, Json, parse
from prism.protocol.concurrency import race, together
from prism.protocol.service import CHAT, COMPLETIONS, EMBEDDINGS, Chunks, Service

__all__ = [
    "CHAT",
    "COMPLETIONS",
    "EMBEDDINGS",
    "MAX_BYTES",
    "REFUSALS",
    "TOO_LARGE",
    "Body",
    "Chunks",
    "Json",
    "Service",
    "parse",
    "race",
    "together",
]
