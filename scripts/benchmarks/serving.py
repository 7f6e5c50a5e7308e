"""What `prism serve` and `prism batch` cost, against the same work through `model.generate`."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import typer

import prism
from prism.batch import Job, run_here
from prism.protocol import Service
from scripts.benchmarks.shapes import model_file
from tests.server.process import serving
from tests.tiny import tiny_model, write_model

app = typer.Typer(help=__doc__, no_args_is_help=True)

PLAIN = {"ignore_eos": True, "draft": 0, "cache": False, "seed": 0}
MIB = 1 << 20


@app.command()
def speed(model: str, threads: int = 2, rounds: int = 9, tokens: int = 64):
    """Tokens per second with 1 client, with 16, and for a file of 64 lines."""
    path, options = model_file(model), PLAIN | {"max_tokens": tokens}
    with prism.load(path, threads=threads) as loaded, serving(path, "-t", threads) as server:

        def clients(prompts, stream):
            bodies = [{"prompt": prompt, "stream": stream} | options for prompt in prompts]
            assert {status for status, _ in asyncio.run(_all(server.port, bodies))} == {200}

        def batch(prompts):
            with TemporaryDirectory() as folder:
                source = _write_lines(Path(folder), prompts, options)
                with Job(source, source.with_name("out.jsonl"), {}) as job:
                    run_here(job, Service(loaded, "", {}), lambda done, total: None)
                assert (job.tally.written, job.tally.failed) == (len(prompts), 0)

        served = {"whole": partial(clients, stream=False), "stream": partial(clients, stream=True)}
        print("| Requests | Way | Tokens/s | `generate` | Share |\n|--:|---|--:|--:|--:|")
        for count, ways in ((1, served), (16, served), (64, {"batch": batch})):
            # Short runs are repeated more, so that each case takes about as long.
            repeats = rounds * max(1, 4 // count) if count < 64 else rounds // 2
            ways = {"generate": partial(loaded.generate, **options)} | ways
            seconds = _take_turns(ways, _prompts(count), repeats)
            direct = seconds.pop("generate")
            for way, times in seconds.items():
                ours, theirs = (count * tokens / median(x) for x in (times, direct))
                share = median(a / b for a, b in zip(direct, times, strict=True))
                print(f"| {count} | {way} | {ours:.0f} | {theirs:.0f} | {share:.1%} |", flush=True)


@app.command()
def crowd(model: str, threads: int = 2, clients: int = 200, tokens: int = 16):
    """Waves of many clients at once, of which a third leave after their first tokens."""
    path, prompts = model_file(model), _prompts(clients)
    options = {"ignore_eos": True, "max_tokens": tokens, "seed": 0}
    with prism.load(path, threads=threads) as loaded:
        solo = {x: loaded.generate(x, **options).text for n, x in enumerate(prompts) if n % 3}
    bodies = [{"prompt": x, "stream": True} | options for x in prompts]
    bodies[::3] = [body | {"max_tokens": -1} for body in bodies[::3]]

    async def wave(port, bodies):
        delays, work = [], asyncio.create_task(_all(port, bodies))
        while not work.done():
            start = time.perf_counter()
            assert (await _request(port, "GET /health"))[0] == 200
            delays.append(time.perf_counter() - start)
            await asyncio.sleep(0.02)
        return work.result(), delays

    with serving(path, "-t", threads) as server:
        memory = server.process.memory_info
        print(f"The server starts at {memory().rss / MIB:.0f} MiB\n")
        print("| Prompt cache | Statuses | As alone | /health median | Slowest | Memory after |")
        print("|---|---|--:|--:|--:|--:|")
        for cache in (False, False, True, True):
            replies, delays = asyncio.run(wave(server.port, [x | {"cache": cache} for x in bodies]))
            server.wait_until_idle()
            texts = {x: _text(data) for x, (_, data) in zip(prompts, replies, strict=True)}
            print(
                f"| {'on' if cache else 'off'} | {dict(Counter(status for status, _ in replies))} "
                f"| {sum(texts[x] == solo[x] for x in solo)} of {len(solo)} "
                f"| {1000 * median(delays):.0f} ms | {1000 * max(delays):.0f} ms "
                f"| {memory().rss / MIB:.0f} MiB |",
                flush=True,
            )


@app.command()
def memory():
    """The peak memory of `prism batch` on a tiny model, for files of two sizes."""
    print("| Lines | Peak memory |\n|--:|--:|")
    for count in (10_000, 100_000):
        with TemporaryDirectory() as folder:
            model = write_model(Path(folder, "tiny.gguf"), *tiny_model())
            prism.load(model).close()  # Compiling would take more memory than the job.
            source = _write_lines(Path(folder), _prompts(count), {"max_tokens": 2})
            command = [sys.executable, "-m", "prism", "batch", model, source, Path(folder, "out")]
            process, peak = psutil.Popen([*command, "-t", "1"], stderr=subprocess.DEVNULL), 0
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
            assert Path(folder, "out").read_bytes().count(b'"error":null') == count
        print(f"| {count:,} | {peak / MIB:.1f} MiB |", flush=True)


def _prompts(count):
    return [f"Story number {number} begins in a small town, where" for number in range(count)]


def _write_lines(folder, prompts, options):
    path = folder / "in.jsonl"
    path.write_text("".join(json.dumps({"prompt": x} | options) + "\n" for x in prompts))
    return path


def _take_turns(ways, prompts, rounds):
    """The seconds of each way in each round, after one to warm up. The order alternates."""
    seconds = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            ways[name](prompts)
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


async def _all(port, bodies):
    """A client whose request has no limit leaves when its first text comes."""
    return await asyncio.gather(
        *(_request(port, "POST /v1/completions", x, leaves=x["max_tokens"] < 0) for x in bodies)
    )


async def _request(port, action, body=None, leaves=False):
    """The least that a client can do, since it shares the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body) if body else ""
    writer.write(f"{action} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
    data = await (reader.readline() if leaves else reader.read())
    writer.close()
    return status, data


def _text(events):
    chunks = [json.loads(x[6:]) for x in events.splitlines() if x.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


if __name__ == "__main__":
    app()
