"""Mean KL divergence from float32 arithmetic on the same file's dequantised weights."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import prism
from prism.architectures import build_decoder
from prism.backends.interface import PAGE, Span
from prism.backends.reference import ReferenceProgram
from prism.gguf import read_gguf

LENGTH = 512
PEER = """
import sys, llama_cpp, numpy as np
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, logits_all=True, flash_attn=True, verbose=False)
logits = []
for tokens in np.load(sys.argv[2]):
    model.reset()
    model.eval(tokens.tolist())
    logits.append(model.scores.copy())
np.save(sys.argv[2], logits)
"""


def compare(peer_python: Path, text: Path, models: list[Path], chunks: int = 4):
    """KL divergence of both programs. PEER_PYTHON must be able to import llama_cpp."""
    print("| Model | prism | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for path in models:
        with prism.load(path) as model:
            tokens = model.tokenizer.encode(text.read_text(encoding="utf-8-sig"))
            tokens = np.reshape(tokens[: chunks * LENGTH], (chunks, LENGTH))
            ours = [model.logits(chunk) for chunk in tokens]
        with tempfile.TemporaryDirectory() as folder:
            np.save(exchange := Path(folder, "exchange.npy"), tokens)
            subprocess.run([peer_python, "-c", PEER, path, exchange], check=True)
            theirs = np.load(exchange)
        exact = list(_reference_logits(path, tokens))
        a, b = (np.mean(list(map(_divergence, exact, logits))) for logits in (ours, theirs))
        print(f"| {path.stem} | {a:.3g} | {b:.3g} | {a / b:.2f} |", flush=True)


def _reference_logits(path, chunks):
    decoder = build_decoder(read_gguf(path))
    program = ReferenceProgram(decoder.graph)
    for tokens in chunks:
        span = Span(0, LENGTH, [program.new_page() for _ in range(LENGTH // PAGE)])
        inputs = {decoder.tokens: tokens, decoder.output_rows: np.arange(LENGTH)}
        if decoder.positions:
            inputs[decoder.positions] = np.arange(LENGTH)
        yield program.run([span], inputs)[0]


def _divergence(exact, other):
    def log_softmax(logits):
        shifted = logits.astype(float) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(other)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()
