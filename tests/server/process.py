"""A real `prism serve`, on a free port of this machine."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    process: psutil.Popen
    url: str
    http: httpx.Client
    client: openai.OpenAI

    @property
    def port(self):
        return httpx.URL(self.url).port

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [x for family in families for x in family.samples if x.name == name]
        assert samples or labels, name
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def wait_for(self, **values):
        """Until each `prism_` metric has the value given."""
        wait_until(lambda: all(self.metric(f"prism_{x}") == y for x, y in values.items()))

    def wait_until_idle(self):
        self.wait_for(requests_in_progress=0, sequences_running=0, sequences_waiting=0)


def wait_until(condition):
    give_up = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


@contextmanager
def started(*arguments, env=None):
    """It hears Ctrl-C even if the tests run in the background, where that is ignored."""
    command = [sys.executable, "-m", "prism", *map(str, arguments)]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def serving(model, *options, env=None, verify=True):
    """The server must print nothing once it is up: no prompt, warning or traceback."""
    with started("serve", model, "--port", 0, *options, env=env) as process:
        said = ""
        while not (line := process.stderr.readline()).startswith("Serving"):
            said += line
            assert line, said
        url = line.split()[-1]
        with httpx.Client(base_url=url, trust_env=False, timeout=90, verify=verify) as http:
            transport = openai.DefaultHttpxClient(trust_env=False, verify=verify)
            options = {"api_key": "unused", "max_retries": 0, "http_client": transport}
            with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
                yield Server(process, url, http, client)
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        assert process.communicate(timeout=60)[1] == ""
