"""What the engine adds to one plain sequence: batching, speculation, reuse, bounded memory."""

import inspect
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import typer

import prism
from prism.engine import sampling
from prism.engine.generation import Generation
from scripts.benchmarks.shapes import model_file

app = typer.Typer(help=__doc__, no_args_is_help=True)

REAL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STORY = """The lighthouse at Karrow Point was built in 1871, after three grain ships were lost on \
the reef in a single winter. Its first keeper, Edith Marlowe, tended the lamp for thirty-four \
years and kept a daily record of the weather, the tides and every vessel that passed. In 1923 the \
oil lamp gave way to an electric one, and in 1968 the last keeper, Tomas Brandt, was replaced by a \
timer. The tower then stood empty until a group of fishermen from Selby Harbour bought it for one \
pound. They repaired the roof, repainted the walls and opened the cottage as a small museum, which \
now has about nine thousand visitors a year."""
CODE = inspect.getsource(sampling.survivors)
PEOPLE = {
    "type": "object",
    "properties": {
        "first_keeper": {"type": "string"},
        "last_keeper": {"type": "string"},
        "year_built": {"type": "integer"},
        "visitors_per_year": {"type": "integer"},
    },
    "required": ["first_keeper", "last_keeper", "year_built", "visitors_per_year"],
}
TASKS = {
    "Quoting": (f"Repeat this text exactly, word for word:\n\n{STORY}", {}),
    "Editing prose": (f"Rewrite this text with 1871 changed to 1875:\n\n{STORY}", {}),
    "Editing code": (f"Rename `kept` to `chosen` in this code:\n\n```python\n{CODE}```", {}),
    "Summary": (f"{STORY}\n\nSummarise that in three sentences.", {}),
    "Extraction to a schema": (f"{STORY}\n\nGive the facts as JSON.", {"schema": PEOPLE}),
    "Free chat": ("Why do people enjoy walking in the mountains?", {}),
    "Free chat, sampled": ("Tell me a story about a fox.", {"temperature": 0.8}),
}


def _decode_speed(pieces):
    times = [perf_counter() for _ in pieces]
    return (len(times) - 1) / (times[-1] - times[0])


@app.command()
def batching(llama_batched_bench: Path, model: str = "Llama-1B:Q4_K_M", rounds: int = 3):
    """Total decode speed of 4 and 16 sequences, with prompts of 32 tokens and replies of 64."""

    def peer(count, flash):
        arguments = ["-m", model_file(model), "-t", "2", "-c", "2048", "-fa", flash]
        arguments += ["-npp", "32", "-ntg", "64", "-npl", str(count), "--output-format", "jsonl"]
        output = subprocess.check_output(
            [llama_batched_bench, *arguments], stderr=subprocess.STDOUT
        )
        return next(json.loads(x)["speed_tg"] for x in output.splitlines() if b"speed_tg" in x)

    def ours(count):
        prompts, times = [[sequence + 1] * 32 for sequence in range(count)], []
        for tokens in (1, 65):
            start = perf_counter()
            loaded.generate(prompts, max_tokens=tokens, ignore_eos=True, draft=0, cache=False)
            times.append(perf_counter() - start)
        return count * 64 / (times[1] - times[0])

    print("| Sequences | prism | llama.cpp | Ratio |\n|--:|--:|--:|--:|")
    with prism.load(model_file(model), threads=2) as loaded:
        loaded.generate([1] * 512, max_tokens=1)
        for count in (4, 16):
            flash = max(("on", "off"), key=lambda setting: peer(count, setting))
            runs = [(ours(count), peer(count, flash)) for _ in range(rounds)]
            mine, theirs = map(median, zip(*runs, strict=True))
            print(f"| {count} | {mine:.0f} | {theirs:.0f} | {mine / theirs:.2f} |", flush=True)


@app.command()
def speculation(model: str = REAL, rounds: int = 5):
    """Decode speed with drafts and without. No earlier request helps."""
    print("| Task | Tokens | No drafts | Default | Ratio |\n|---|--:|--:|--:|--:|")
    with prism.load(model, threads=2) as loaded:
        for name, (prompt, extra) in TASKS.items():
            messages = [{"role": "user", "content": prompt}]
            options = {"temperature": 0, "seed": 0, "max_tokens": 160, "cache": False} | extra
            runs = [
                [
                    _decode_speed(loaded.chat(messages, stream=True, draft=draft, **options))
                    for draft in (0, None)
                ]
                for _ in range(rounds)
            ]
            plain, drafted = map(median, zip(*runs, strict=True))
            tokens = loaded.chat(messages, **options).usage.completion_tokens
            ratio = median(with_drafts / without for without, with_drafts in runs)
            print(f"| {name} | {tokens} | {plain:.0f} | {drafted:.0f} | {ratio:.2f} |", flush=True)


@app.command()
def reuse(model: str, vocabulary: Path | None = None, history: int = 4000):
    """The second turn of a chat whose template rewrites the last reply."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\nWell:{% endif %}"
    )
    with prism.load(model_file(model, vocabulary), threads=2, chat_template=template) as loaded:
        words = loaded.tokenizer.encode(STORY * 100)[:history]
        messages = [{"role": "user", "content": loaded.tokenizer.decode(words)}]
        for question in ("Why?", None):
            start = perf_counter()
            usage = loaded.chat(messages, max_tokens=1).usage
            read = usage.prompt_tokens - usage.cached_tokens
            print(f"read {read} of {usage.prompt_tokens} tokens in {perf_counter() - start:.2f} s")
            reply = loaded.chat(messages, max_tokens=40, ignore_eos=True, seed=0)
            print(f"a reply of {len(loaded.tokenizer.encode(reply.text))} tokens")
            messages += [reply.message, {"role": "user", "content": question}]


@app.command("sampling")
def sampling_share(vocabulary: Path, model: str = "Qwen3-0.6B:Q8_0"):
    """The share of a decode step that goes to sampling, the grammar and the reply's text."""
    accept, spent = Generation.accept, []

    def timed(*arguments):
        start = perf_counter()
        accept(*arguments)
        spent.append(perf_counter() - start)

    Generation.accept = timed
    words = {"type": "string", "maxLength": 40}
    cases = {
        "Defaults": {},
        "With a schema": {"schema": {"type": "array", "items": PEOPLE, "minItems": 99}},
        "With bounded strings": {"schema": {"type": "array", "items": words, "minItems": 99}},
        "With logprobs": {"logprobs": 5},
    }
    with prism.load(model_file(model, vocabulary), threads=2) as loaded:
        for name, options in cases.items():
            spent.clear()
            speed = _decode_speed(loaded.stream("Hi", max_tokens=200, seed=0, draft=0, **options))
            mean = sum(spent[1:]) / len(spent[1:])
            print(f"{name}: {mean * 1e6:.0f} µs, {mean * speed:.1%} of a step")


_MEMORY = """
import json, random, resource, sys, psutil, prism

path, context, limit, requests = json.loads(sys.argv[1])
rng, levels = random.Random(0), []
with prism.load(path, context=context, memory_limit=limit) as model:
    model.generate([1] * (context - 8), ignore_eos=True)
    for _ in range(requests // 100):
        prompts = [rng.choices(range(300), k=rng.randint(1, 80)) for _ in range(100)]
        model.generate(prompts, max_tokens=8)
        levels.append(psutil.Process().memory_info().rss >> 20)
print("peak:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, "MiB")
print("after each 100 requests:", levels)
"""


@app.command()
def memory(model: str, context: int = 4096, requests: int = 0, limited: bool = True):
    """Peak memory in a process of its own, with the prediction as its limit. Linux only."""
    path = str(model_file(model))
    predicted = prism.inspect(path, context=context).memory.total
    print("predicted:", predicted >> 20, "MiB", flush=True)
    arguments = json.dumps([path, context, predicted if limited else None, requests])
    subprocess.run([sys.executable, "-c", _MEMORY, arguments], check=True)
