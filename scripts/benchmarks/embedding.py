"""Sentences per second, from text to vectors. The two programs take turns."""

import json
import re
import subprocess
import time
from itertools import product
from pathlib import Path
from random import Random
from statistics import median

import numpy as np

import prism

BATCHES = (128, 256, 512, 2048)
PEER = """
import json, sys, time, llama_cpp
path, threads, batch, flash_attention, texts = json.load(sys.stdin)
model = llama_cpp.Llama(
    path, embedding=True, n_ctx=batch, n_batch=batch, n_ubatch=batch, flash_attn=flash_attention,
    n_threads=threads, n_threads_batch=threads, verbose=False,
)
model.embed(texts[:32])
start = time.perf_counter()
vectors = model.embed(texts, truncate=False)
json.dump([time.perf_counter() - start, vectors], sys.stdout)
"""


def compare(
    peer_python: Path, text: Path, model: Path, count: int = 1000, threads: int = 2, rounds: int = 3
):
    """Embeds sentences drawn from TEXT. PEER_PYTHON must be able to import llama_cpp."""
    sentences = re.split(r"(?<=[.!?])\s+|\n", text.read_text(encoding="utf-8-sig"))
    texts = Random(0).sample([x.strip() for x in sentences if x.strip()], count)

    def ours():
        with prism.load(model, threads=threads) as loaded:
            loaded.embed(texts[:32])
            start = time.perf_counter()
            vectors = loaded.embed(texts)
            return time.perf_counter() - start, vectors

    def theirs(batch, flash_attention, texts=texts):
        request = json.dumps([str(model), threads, batch, flash_attention, texts]).encode()
        return json.loads(subprocess.check_output([peer_python, "-c", PEER], input=request))

    lengths = [len(tokens) for tokens in map(prism.load_tokenizer(model).encode, texts)]
    print(f"{count} sentences of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    # The least batch that holds every sentence is tried too, as llama.cpp tends to like it best.
    batches = sorted({max(batch, *lengths) for batch in BATCHES})
    setting = min(product(batches, (False, True)), key=lambda x: theirs(*x, texts[::4])[0])
    print("llama.cpp is fastest with a batch of {} and flash attention {}".format(*setting))

    runs = [(ours(), theirs(*setting)) for _ in range(rounds)]
    a, b = (count / median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    (_, units), (_, vectors) = runs[0]
    cosine = np.min(np.sum(units * vectors, axis=1) / np.linalg.norm(vectors, axis=1))
    print("\n| Model | prism | llama.cpp | Ratio | Least cosine |\n|---|--:|--:|--:|--:|")
    print(f"| {model.stem} | {a:.0f} | {b:.0f} | {a / b:.2f} | {cosine:.5f} |")
