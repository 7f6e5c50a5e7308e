"""A stand-in for a model, whose next token is a checksum of what its pages hold."""

import zlib

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import PAGE
from prism.engine.batch import Batch
from prism.engine.jobs import Generation
from prism.engine.options import settle
from prism.engine.results import join
from prism.gguf import Metadata
from prism.graph import Graph, ops
from prism.text import Tokenizer

VOCABULARY = 101
STEP_TOKENS = 100


def following(tokens):
    return zlib.crc32(bytes(tokens)) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(following(tokens))
    return tokens[len(prompt) :]


class EchoProgram:
    """`during_step` is called once a step has written its pages. It may raise."""

    def __init__(self):
        self.steps, self.interruptions, self.closed = [], 0, False
        self.during_step = lambda: None

    def new_page(self):
        return [None] * PAGE

    def run(self, spans, inputs):
        ids, output_rows = inputs.values()
        places = [(span.pages, span.start + i) for span in spans for i in range(span.count)]
        for (pages, position), token in zip(places, ids, strict=True):
            pages[position // PAGE][position % PAGE] = token
        self.steps.append(len(ids))
        self.during_step()
        outputs = (places[row] for row in output_rows)
        chosen = [following([x for page in pages for x in page][: at + 1]) for pages, at in outputs]
        return [np.eye(VOCABULARY, dtype=np.float32)[chosen]]

    def interrupt(self):
        self.interruptions += 1

    def close(self):
        self.closed = True


def echo_batch():
    program, inputs = EchoProgram(), (ops.indices("ids", STEP_TOKENS), ops.indices("rows", 8))
    return Batch(Decoder(Graph([]), *inputs, None, VOCABULARY, 1 << 16), program), program


def greedy(prompt, max_tokens=4, **options):
    settings = settle({"temperature": 0, "max_tokens": max_tokens, **options}, {}, VOCABULARY)
    return Generation(list(prompt), settings, Tokenizer(Metadata({})), 1 << 16, True, True)


def outcome(job):
    """A finished job's completion, or its error."""
    *pieces, error = (job.outbox.get() for _ in range(job.outbox.qsize()))
    return error or join(pieces)


def finish(batch, *jobs):
    batch.waiting.extend(jobs)
    while not batch.idle:
        batch.step()
    return [outcome(job) for job in jobs]


def fail_once(program, error):
    def fail():
        program.during_step = lambda: None
        raise error

    program.during_step = fail
