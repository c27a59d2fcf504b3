"""Network addresses, as flags and clients write them."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass
from typing import Self

# Forms that gRPC parses itself, such as `unix:/run/draftwire` and `ipv4:10.0.0.1:80,10.0.0.2:80`.
GRPC_SCHEMES = ("unix:", "ipv4:", "ipv6:")
_MAX_PORT = 65535


@dataclass(frozen=True)
class Address:
    """A host and a port. An IPv6 host has brackets in text, and none in `host`."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Splits HOST:PORT, and raises `ValueError` for anything else."""
        host, colon, port = text.rpartition(":")
        if not colon or "," in host or not port.isdecimal() or int(port) > _MAX_PORT:
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.strip("[]"), int(port))

    @classmethod
    def try_parse(cls, text: str) -> Self | None:
        """Splits HOST:PORT, and returns None for anything else, such as a Unix socket."""
        try:
            return cls.parse(text)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or None if it is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_ipv6(self) -> bool:
        return isinstance(self.ip, ipaddress.IPv6Address)

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach the address. No name is resolved."""
        ip = self.ip
        if ip is None:
            return self.host.lower().removesuffix(".") == "localhost"
        if isinstance(ip, ipaddress.IPv6Address) and ip.ipv4_mapped:
            return ip.ipv4_mapped.is_loopback
        return ip.is_loopback
