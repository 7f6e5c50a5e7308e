"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import prism

OBJECT_STORE_BYTES = 512 << 20


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the `ray` module, which reads its environment when it is imported."""
    if not find_spec("ray"):
        raise prism.RequestError('--ray needs Ray: install prism with pip install ".[ray]"')
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # Or SIGTERM looks like a crash.
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        options.update(include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES)
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this means loopback only.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
        )
    import ray

    try:
        if match := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address):
            # Ray would go on trying a wrong address for many minutes.
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        # Even with the dashboard and usage statistics off, Ray would start the dashboard's process,
        # which asks cloud metadata services where it is. No option prevents that.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, **options)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise prism.RequestError(f"cannot use Ray at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()
