"""`prism serve`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from prism.cli.loading import Context, Loader, Threads
from prism.cli.output import note
from prism.cli.sampling import Sampling, Shape
from prism.cli.serving import Serving, chosen

_PEM: dict[str, Any] = {"metavar": "FILE", "exists": True, "dir_okay": False}


@dataclass
class Network:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PRISM_API_KEY", help="Clients must send this.")
    ] = None
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Listen beyond this machine without a key.")
    ] = False
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Answer to this name too. May be repeated.")
    ] = None
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let this site's pages call. May be repeated.")
    ] = None
    ssl_cert_file: Annotated[Path | None, Option(help="A PEM certificate: HTTPS.", **_PEM)] = None
    ssl_key_file: Annotated[Path | None, Option(help="Its private key.", **_PEM)] = None

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key.isascii() and key.split() == [key]):
            raise BadParameter("it must be ASCII text with no spaces", param_hint="'--api-key'")
        if self.ssl_key_file and not self.ssl_cert_file:
            raise BadParameter("it needs --ssl-cert-file", param_hint="'--ssl-key-file'")


def serve(
    *,
    loader: Loader,
    network: Network,
    max_queue: Annotated[
        int, Option(min=1, help="The most requests that may be running or waiting.")
    ] = 256,
    grace: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 5,
    threads: Threads = None,
    context: Context = 0,
    serving: Serving,
    sampling: Sampling,
    shape: Shape,
) -> None:
    """Serve the OpenAI API and a chat page.

    Sampling options hold for the requests that leave them unset.
    """
    from prism.protocol import Service
    from prism.server import Access, Listener

    name, template, defaults = serving.name(loader), serving.template(), chosen(sampling, shape)
    key, tls = network.api_key, (network.ssl_cert_file, network.ssl_key_file)
    with (
        Listener(network.host, network.port, *tls, bool(key) or network.allow_no_key) as listener,
        loader.load(threads, context, template) as model,
    ):
        hosts = {host.lower() for host in (network.host, *(network.allow_host or ()))}
        if key and listener.is_exposed:  # It goes by names unknown here, and the key guards it.
            hosts.add("*")
        origins = {origin.lower().rstrip("/") for origin in network.allow_origin or ()}
        listener.serve(
            Service(model, name, defaults),
            Access(key, hosts, origins),
            max_queue,
            grace,
            ready=lambda: note(f"Serving {name} at {listener.url}"),
        )
