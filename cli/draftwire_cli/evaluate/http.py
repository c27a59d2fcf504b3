"""The HTTP client with which `evaluate` reaches a baseline server and the services' metrics."""

from __future__ import annotations

import functools
import ssl

import httpx2


@functools.cache
def http_client() -> httpx2.Client:
    """Returns the process's client, which is made once so that no timed request pays for that.

    It ignores proxy variables and asks for no compression, since either could buffer a stream. Each
    request gets a new connection at once, so none waits for another and none is left open.
    """
    return httpx2.Client(
        trust_env=False,
        verify=ssl.create_default_context(),
        headers={"accept-encoding": "identity"},
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
    )
