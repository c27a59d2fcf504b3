"""Turns --verifier-address into one address for each verifier."""

from __future__ import annotations

import asyncio
import logging
import socket
from typing import NamedTuple

from draftwire import transport
from draftwire.address import GRPC_SCHEMES, Address

logger = logging.getLogger(__name__)


class Endpoint(NamedTuple):
    address: str
    authority: str | None = None  # the name that it was resolved from


async def resolve(entry: str) -> list[Endpoint]:
    """A name stands for all its addresses, as a headless service's does."""
    name = entry.removeprefix("dns:///")
    if name.startswith(GRPC_SCHEMES) or "://" in name:
        return [Endpoint(entry)]
    address = Address.parse(name)
    if address.host == "localhost":
        return [Endpoint(entry)]
    if address.ip is not None:
        return [Endpoint(name)]
    loop = asyncio.get_running_loop()
    records = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    hosts = sorted({str(record[4][0]) for record in records})
    return [Endpoint(str(Address(ip, address.port)), name) for ip in hosts]


class Discovery:
    def __init__(self, addresses: str) -> None:
        self._found = {entry: list[Endpoint]() for entry in transport.split_addresses(addresses)}
        self._failing: set[str] = set()

    async def endpoints(self) -> set[Endpoint]:
        """While a name does not resolve, its last addresses stand."""
        await asyncio.gather(*map(self._refresh, self._found))
        return {endpoint for found in self._found.values() for endpoint in found}

    async def _refresh(self, entry: str) -> None:
        try:
            self._found[entry] = await resolve(entry)
            self._failing.discard(entry)
        except (OSError, UnicodeError) as error:
            if entry not in self._failing:
                logger.warning("%s does not resolve: %s", entry, error)
            self._failing.add(entry)
