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
    """An address to connect to. `authority` is the DNS name that it was resolved from, if any."""

    address: str
    authority: str | None = None


async def resolve(entry: str) -> list[Endpoint]:
    """Returns the endpoints of one entry. A DNS name gives all its addresses, one for each pod."""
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
    """Resolves a comma-separated list of addresses, and remembers the last answers."""

    def __init__(self, addresses: str) -> None:
        self._found = {entry: list[Endpoint]() for entry in transport.split_addresses(addresses)}
        self._failing: set[str] = set()

    async def endpoints(self) -> set[Endpoint]:
        """Resolves every entry again. A name that does not resolve keeps its last addresses."""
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
