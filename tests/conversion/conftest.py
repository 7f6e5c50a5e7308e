"""Every test has its own cache, and a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.conversion.checkpoints import write_checkpoint

COMMIT = "c0" * 20


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files of the repository `owner/repo`."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        file = path.removeprefix(f"/owner/repo/resolve/{COMMIT}/")
        if hub.page:
            self.reply(200, hub.page)
        elif path == "/api/models/owner/repo":
            self.reply(200, json.dumps({"id": "owner/repo", "sha": COMMIT}).encode())
        elif path == f"/api/models/owner/repo/tree/{COMMIT}":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
                for name, content in hub.files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif file not in hub.files:
            self.reply(404, error="RepoNotFound")
        elif hub.is_gated:
            self.reply(401, error="GatedRepo")
        else:
            if self.command == "GET":
                hub.downloads.append(file)
            self.reply(200, hub.files[file])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET" and self.server.cuts and "/resolve/" in self.path:
            self.wfile.write(body[: len(body) // 2])
            self.server.cuts.pop()()
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.downloads, server.is_gated = {}, [], [], False
        server.cuts = []  # Each stops one download halfway, and is then called.
        server.page = None  # If set, the answer to every request.
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PRISM_CACHE", str(tmp_path / "cache"))
        # The library reads these on import: the variables serve new processes, the constants this.
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny")
