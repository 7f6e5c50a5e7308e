"""The life of a request that gives the model work: admitted, read, answered, or cancelled."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from time import monotonic
from typing import Any

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

import prism
from prism.protocol import MAX_BYTES, REFUSALS, TOO_LARGE, Chunks, Json, parse, race
from prism.server.errors import Failure
from prism.server.metrics import Metrics

Answer = Callable[[str, Json], Awaitable[Json | Chunks]]

CLIENT_LEFT = 499
"""The status that nginx made customary for this. Only the metrics see it."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Desk:
    """An ASGI endpoint. FastAPI's own keep working for a client that has left."""

    def __init__(self, answer: Answer, places: int, metrics: Metrics) -> None:
        self._answer, self._places, self._metrics = answer, places, metrics
        self._working: set[asyncio.Task[None]] = set()
        metrics.in_progress.set_function(lambda: len(self._working))

    def cancel_all(self) -> None:
        for work in self._working:
            work.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(Request(scope, receive), send, self._metrics)
        if len(self._working) >= self._places:
            message = f"the queue is full, with {self._places} requests; try again shortly"
            await exchange.fail(Failure(429, message, "rate_limit_exceeded", {"Retry-After": "1"}))
            return
        work = asyncio.create_task(exchange.run(self._answer))
        self._working.add(work)
        work.add_done_callback(self._working.remove)
        try:
            await work
        except asyncio.CancelledError:
            await exchange.fail(Failure(503, "the server is shutting down"))
        except ClientDisconnect:
            exchange.record(CLIENT_LEFT)
        except Failure as failure:
            await exchange.fail(failure)
        except prism.ContextError as error:  # At this code, agents shorten their history.
            await exchange.fail(Failure(400, str(error), "context_length_exceeded"))
        except REFUSALS as error:
            await exchange.fail(Failure(400, str(error)))
        except Exception:
            logging.getLogger(__name__).exception("A request failed")
            await exchange.fail(Failure(500, "the request failed; the server's log says why"))


class _Exchange:
    def __init__(self, request: Request, send: Send, metrics: Metrics) -> None:
        self._request, self._send, self._metrics = request, send, metrics
        self._path, self._began = request.scope["path"], monotonic()
        self._streaming = False

    async def run(self, answer: Answer) -> None:
        body = parse(await self._read())
        await race(self._reply(answer, body), self._watch())
        self.record(200)

    async def fail(self, failure: Failure) -> None:
        self.record(failure.status)
        if self._streaming:
            await self._write(_event(failure.body), more=False)
        else:
            await self._respond(failure.response)

    def record(self, status: int) -> None:
        self._metrics.requests.labels(self._path, status).inc()
        if status == 200:
            self._metrics.duration.labels(self._path).observe(monotonic() - self._began)

    async def _read(self) -> bytes:
        if int(self._request.headers.get("content-length", 0)) > MAX_BYTES:
            raise Failure(413, TOO_LARGE)
        body = bytearray()
        async for part in self._request.stream():
            body += part
            if len(body) > MAX_BYTES:
                raise Failure(413, TOO_LARGE)
        return bytes(body)

    async def _watch(self) -> None:
        """Once the body is read, all that is left to receive is the client's leaving."""
        await self._request.receive()
        raise ClientDisconnect

    async def _reply(self, answer: Answer, body: Json) -> None:
        if isinstance(reply := await answer(self._path, body), dict):
            await self._respond(Response(to_json(reply), media_type="application/json"))
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        async with aclosing(reply):
            burst = await anext(reply)
            self._metrics.first_token.observe(monotonic() - self._began)
            await self._write(b"".join(map(_event, burst)))
            async for burst in reply:
                await self._write(b"".join(map(_event, burst)))
        await self._write(b"data: [DONE]\n\n", more=False)

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _event(value: Any) -> bytes:
    # Some clients would end a line at U+2028 or U+0085.
    return b"data: %b\n\n" % to_json(value, ensure_ascii=True)
