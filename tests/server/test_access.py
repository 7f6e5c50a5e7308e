import os
import shutil
import socket
import ssl
import subprocess

import openai
import pytest

from prism.cli import main
from tests.server.process import serving

HELLO = {"prompt": "Hello", "max_tokens": 1}


def status(server, **headers):
    return server.http.post("/v1/completions", json=HELLO, headers=headers).status_code


def test_it_listens_on_loopback_only(server):
    connections = server.process.net_connections()
    assert [x.laddr.ip for x in connections if x.status == "LISTEN"] == ["127.0.0.1"]


def test_another_sites_page_is_refused(server):
    for host in ("localhost:80", "LOCALHOST", "127.0.0.1:1", "[::1]:80"):
        assert status(server, host=host, origin=f"http://{host}") == 200
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example", "[", ""):
        assert status(server, host=host, origin=f"http://{host}") == 403
    for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
        assert status(server, origin=origin) == 403
    asking = {"origin": "http://site.example", "access-control-request-method": "POST"}
    preflight = server.http.options("/v1/completions", headers=asking)
    assert preflight.status_code == 403
    assert not any(name.startswith("access-control") for name in preflight.headers)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_key_tls_other_sites_and_defaults(path, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    making = "req -x509 -newkey rsa:2048 -nodes -subj /CN=prism -addext subjectAltName=IP:127.0.0.1"
    files = "-out", certificate, "-keyout", key
    subprocess.run(["openssl", *making.split(), *files], check=True, capture_output=True)
    options = ["--ssl-cert-file", certificate, "--ssl-key-file", key, "-a", "own/name"]
    options += ["--allow-host", "Box.example", "--allow-origin", "https://site.example/"]
    options += ["-n", 3, "-l", "97+100"]
    env = os.environ | {"PRISM_API_KEY": "secret"}
    trust = ssl.create_default_context(cafile=certificate)
    with serving(path, *options, env=env, verify=trust) as server:
        assert server.url.startswith("https://")
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        for wrong in ("secret", "Basic secret", "Bearer secre", b"Bearer \xff"):
            assert status(server, authorization=wrong) == 401
        paths = "/", "/chat.js", "/health", "/metrics", "/tokenizer_info"
        assert [server.http.get(x).status_code for x in paths] == [200, 200, 200, 401, 401]

        client = server.client.with_options(api_key="secret")
        assert client.models.retrieve("own/name").id == "own/name"
        for limit, text in ((None, "aaa"), (1, "a")):
            reply = client.completions.create(model="any", prompt="Hello", max_tokens=limit)
            assert reply.choices[0].text == text

        asking = {"origin": "https://site.example", "access-control-request-method": "POST"}
        preflight = server.http.options("/v1/completions", headers=asking)
        assert preflight.headers["access-control-allow-origin"] == "https://site.example"
        server.http.headers["authorization"] = "Bearer secret"
        assert status(server, host="box.example", origin="https://site.example") == 200
        assert status(server, host="other.example") == 403
        assert status(server, origin="https://other.example") == 403


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "--api-key"),
        (["--ssl-key-file", __file__], "--ssl-cert-file"),
        (["--ssl-cert-file", __file__], "PEM"),
        ([], "already in use"),
    ],
)
def test_faults_show_before_the_model_loads(options, cause, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1]), *options])
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_bad_default_is_refused_at_the_start(path, capsys):
    assert main(["serve", str(path), "--port", "0", "--top-p", "2"])
    assert "top_p" in capsys.readouterr().err
