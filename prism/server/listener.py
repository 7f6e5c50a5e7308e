"""The socket, from before the model loads until the last request has ended."""

import asyncio
import gc
import os
import signal
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Self

import uvicorn

import prism
from prism.protocol import Service
from prism.server.access import Access
from prism.server.app import create_app
from prism.server.desk import Desk

BACKLOG = 2048


class Listener:
    """Takes the port at once, so that a fault shows before the slow load. Early clients wait."""

    def __init__(
        self, host: str, port: int, certificate: Path | None, key: Path | None, may_expose: bool
    ) -> None:
        self._tls = _tls(certificate, key) if certificate else None
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, address = min(found)  # IPv4, if the name has both kinds.
            self.is_exposed = not ip_address(address[0]).is_loopback
            if self.is_exposed and not may_expose:
                raise prism.RequestError(
                    f"on {host}, anyone on the network could use the model; "
                    "set --api-key, or pass --allow-no-key"
                )
            self._socket = socket.create_server(address, family=family, backlog=BACKLOG)
        except (socket.gaierror, UnicodeError):
            raise prism.RequestError(f"there is no host named {host!r}") from None
        except OSError as error:
            raise prism.RequestError(
                f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}; "
                "choose another --host or --port"
            ) from None
        # Or a reply's body would wait 40 ms for its header to be acknowledged.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self._tls else 'http'}://{name}:{self._socket.getsockname()[1]}"

    def serve(
        self, service: Service, access: Access, places: int, grace: int, ready: Callable[[], None]
    ) -> None:
        """Until SIGTERM or Ctrl-C. Requests then have `grace` seconds to finish."""
        app, desk = create_app(service, access, places)
        tls = self._tls
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=75,  # Clients drop theirs sooner, so none is closed under them.
            timeout_graceful_shutdown=grace + 2,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        # uvicorn raises the signal again once it has stopped, and a clean stop is no failure.
        previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            _Server(config, desk, grace, ready).run([self._socket])
        finally:
            signal.signal(signal.SIGTERM, previous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()


@dataclass
class _Server(uvicorn.Server):
    config: uvicorn.Config
    desk: Desk
    grace: int
    ready: Callable[[], None]

    def __post_init__(self) -> None:
        super().__init__(self.config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # Or each full collection would stall every client while it walks all this.
        self.ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cancels requests itself, so that their clients get an error and not a cut connection."""
        asyncio.get_running_loop().call_later(self.grace, self.desk.cancel_all)
        await super().shutdown(sockets)


def _tls(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except ssl.SSLError:
        raise prism.RequestError(
            f"{certificate} and {key or 'no key file'} are not a PEM certificate and its key"
        ) from None
    return context
