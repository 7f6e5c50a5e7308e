"""A stand-in for a model, whose next token is a checksum of what its pages hold."""

import zlib

import numpy as np

from prism.architectures import Decoder
from prism.backends.interface import PAGE, Room, Store
from prism.engine.batch import Batch
from prism.engine.generation import Generation, Reply
from prism.engine.options import settle
from prism.engine.results import Completion
from prism.gguf import Metadata
from prism.graph import Graph, ops
from prism.text import Tokenizer, plain_reader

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

    def __init__(self, pages):
        self.rooms = [Room("memory", pages, dict.fromkeys(Store, 1))]
        self.steps, self.interruptions, self.closed = [], 0, False
        self.during_step = lambda: None

    def new_page(self, store):
        return [None] * PAGE

    def run(self, spans, inputs, best):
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


def echo_batch(pages=1 << 20):
    program, inputs = EchoProgram(pages), (ops.indices("ids", STEP_TOKENS), ops.indices("rows", 8))
    return Batch(Decoder(Graph([]), *inputs, None, VOCABULARY, 1 << 16), program), program


def greedy(prompt, max_tokens=4, reply_start=None, **options):
    settings = settle({"temperature": 0, "draft": 0, **options}, {}, VOCABULARY)
    start = len(prompt) - 1 if reply_start is None else reply_start
    reply = Reply(plain_reader(Tokenizer(Metadata({})), ()), (), max_tokens, start)
    return Generation(list(prompt), settings, reply, streamed=True)


def outcome(job):
    """A finished job's completion, or its error."""
    *pieces, error = (job.outbox.get() for _ in range(job.outbox.qsize()))
    return error or Completion.join(pieces)


def finish(batch, *jobs):
    batch.roster.waiting.extend(jobs)
    while not batch.idle:
        batch.step()
    return [outcome(job) for job in jobs]


def fail_once(program, error):
    def fail():
        program.during_step = lambda: None
        raise error

    program.during_step = fail
