"""Who may use the server."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from prism.server.errors import Failure


@dataclass(frozen=True)
class Access:
    key: str | None
    hosts: Collection[str]
    """The names that the server answers to, beside localhost and addresses. "*" is any."""
    origins: Collection[str]
    """The other sites whose pages may call it. "*" is any."""

    def check_site(self, headers: Headers) -> None:
        """A page elsewhere gives itself away by its Origin or, if it rebinds DNS, by its Host."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._answers_to(host):
            raise Failure(403, f"the host {host!r} is not allowed; see --allow-host")
        own = None, f"http://{host}", f"https://{host}"
        if origin not in (*own, *self.origins) and "*" not in self.origins:
            raise Failure(403, f"pages from {origin!r} are not allowed; see --allow-origin")

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self.key.encode())
        if not (matches and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise Failure(401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    def _answers_to(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name != "localhost" and name not in self.hosts and "*" not in self.hosts:
                ip_address(name)
        except ValueError:
            return False
        return True


@dataclass
class Guard:
    """Middleware, so that no route can be added without it."""

    app: ASGIApp
    access: Access
    keyless_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self.app, Headers(scope=scope)
        try:
            self.access.check_site(headers)
            if scope["path"] not in self.keyless_paths:
                self.access.check_key(headers)
        except Failure as failure:
            app = failure.response
        await app(scope, receive, send)
