"""Clients that overlap, queue and leave, and a server that stops."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import openai
import pytest

import prism
from prism.protocol import Service
from prism.server import Access
from prism.server.app import create_app
from tests.server.process import serving, wait_until

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}


def begin(server, body):
    """Sends a request, and reads nothing. The client leaves at the end of the `with` block."""
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return closing(connection)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", [5] * 400_000], ids=["reply", "prompt"])
def test_work_stops_when_its_client_leaves(server, prompt, stream):
    left = server.metric("prism_requests_total", status="499")
    with begin(server, ENDLESS | {"prompt": prompt, "stream": stream}):
        server.wait_for(sequences_running=1)
    server.wait_until_idle()
    assert server.metric("prism_requests_total", status="499") == left + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_frees_its_place(server, stream):
    with begin(server, ENDLESS | {"n": 128}):
        wait_until(lambda: server.metric("prism_sequences_waiting"))
        with begin(server, ENDLESS | {"stream": stream}):
            server.wait_for(requests_in_progress=2)
            assert server.http.get("/health").json() == {"status": "ok"}
            assert server.client.models.list().data
        server.wait_for(requests_in_progress=1)
    server.wait_until_idle()


def test_a_client_that_leaves_in_mid_body(server):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", "{", {"Content-Length": "9"})
        server.wait_for(requests_in_progress=1)
    server.wait_until_idle()


def test_each_of_a_crowd_gets_its_solo_answer(server, model):
    def client(number):
        prompt, leaves = f"Question {number}", number % 3 == 0
        options = {"seed": number, "max_tokens": -1 if leaves else 20, "ignore_eos": True}
        with server.client.completions.create(
            model="any", prompt=prompt, stream=True, extra_body=options
        ) as chunks:
            if leaves:
                return bool(next(chunks))
            text = "".join(chunk.choices[0].text for chunk in chunks)
        return text == model.generate(prompt, **options).text

    with ThreadPoolExecutor(60) as clients:
        assert all(clients.map(client, range(60)))
    server.wait_until_idle()


def test_a_full_queue_and_then_sigterm(path):
    with serving(path, "-t", 1, "--max-queue", 3, "--grace", 2) as server, ExitStack() as stack:
        endless = server.client.completions.create(
            model="any", prompt="a", stream=True, extra_body=ENDLESS
        )
        whole = stack.enter_context(begin(server, ENDLESS))
        slow = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
        body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
        slow.request("POST", "/v1/completions", headers={"Content-Length": str(len(body))})
        server.wait_for(requests_in_progress=3)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.client.completions.create(model="any", prompt="a")
        assert refusal.value.response.headers["retry-after"] == "1"

        server.process.terminate()
        slow.send(body)
        assert slow.getresponse().status == 200
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert whole.getresponse().status == 503
        assert server.process.wait() == 0


def test_ctrl_c(path):
    with serving(path, "--grace", 0) as server, begin(server, ENDLESS):
        server.wait_for(sequences_running=1)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 130


def test_an_engine_that_has_stopped(path, caplog):
    with prism.load(path, threads=1) as model:
        app, _ = create_app(Service(model, "tiny", {}), Access(None, (), ()), places=1)

    async def statuses():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            replies = await http.get("/health"), await http.post("/v1/completions", json=ENDLESS)
        return [reply.status_code for reply in replies]

    assert asyncio.run(statuses()) == [503, 500]
    assert "closed" in caplog.text
