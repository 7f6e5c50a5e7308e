"""Answers lines many at a time, and writes their records in order."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

import prism
from prism.batch.files import Job, Line
from prism.protocol import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    MAX_BYTES,
    REFUSALS,
    TOO_LARGE,
    Json,
    Service,
    parse,
    together,
)

Answer = Callable[[Line], Awaitable[Json]]
Progress = Callable[[int, int], None]

LINES_PER_MODEL = 64
"""More than a model runs at once, so that a line is ready whenever a place is."""
MAX_HELD_BYTES = 32 << 20
"""Records may wait for a slow line before them. At this size, no more lines are started."""

_SHORT_FORMS = {"messages": CHAT, "prompt": COMPLETIONS, "input": EMBEDDINGS}


def run_here(job: Job, service: Service, progress: Progress) -> None:
    async def main() -> None:
        use_one_helper_thread()
        await run(job, partial(answer_line, service), LINES_PER_MODEL, progress)

    asyncio.run(main())


def use_one_helper_thread() -> None:
    """A tokenizer keeps a cache of some megabytes for each thread that calls it."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))


async def run(job: Job, answer: Answer, width: int, progress: Progress) -> None:
    lines = enumerate(job.lines)
    held: dict[int, tuple[bytes, bool, int]] = {}
    held_bytes = 0
    written = asyncio.Condition()

    def has_room() -> bool:
        return held_bytes < MAX_HELD_BYTES

    def write_ready() -> None:
        nonlocal held_bytes
        while job.tally.written in held:
            record, failed, end = held.pop(job.tally.written)
            job.write(record, failed)
            held_bytes -= len(record)
            progress(*job.extent(end))
            written.notify_all()

    async def lane() -> None:
        nonlocal held_bytes
        for place, line in lines:
            outcome = await answer(line)
            record = job.encode(line, outcome)
            held[place] = record, outcome["error"] is not None, line.end
            held_bytes += len(record)
            async with written:
                write_ready()
                await written.wait_for(has_room)
            await asyncio.sleep(0)  # Or a run of bad lines would keep Ctrl-C waiting.

    await together(lane() for _ in range(width))


async def answer_line(service: Service, line: Line) -> Json:
    """An error that is not the line's own stops the job, which can then be resumed."""
    request: Json = {}
    response = error = None
    try:
        if len(line.data) > MAX_BYTES:
            raise prism.RequestError(TOO_LARGE)
        request = parse(line.data)
        url, body = _call(request, service.defaults)
        reply = cast(Json, await service.answer(url, body | {"stream": False}))
        response = {"status_code": 200, "request_id": line.id, "body": reply}
    except REFUSALS as refusal:
        error = {"code": "invalid_request", "message": f"line {line.number}: {refusal}"}
    return {"custom_id": request.get("custom_id"), "response": response, "error": error}


def _call(request: Json, defaults: Json) -> tuple[str, Json]:
    if request.get("body") is not None:
        if not isinstance(request["body"], dict):
            raise prism.RequestError("body must be an object")
        if request.get("method") not in (None, "POST"):
            raise prism.RequestError("method must be POST")
        return str(request.get("url")), request["body"]
    for field, url in _SHORT_FORMS.items():
        if request.get(field) is not None:
            # Whoever writes no OpenAI request does not expect its default of 16 tokens.
            if request.get("max_tokens") is None and request.get("n_predict") is None:
                request = request | {"max_tokens": defaults.get("max_tokens", -1)}
            return url, request
    raise prism.RequestError(f"a line needs one of body, {', '.join(_SHORT_FORMS)}")
