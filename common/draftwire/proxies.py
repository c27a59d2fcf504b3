"""Decides which connections go through the HTTP proxy that the environment names.

gRPC reads the same variables, but it would send even a loopback connection to the proxy.
"""

from __future__ import annotations

import ipaddress
import os
from contextlib import suppress

from draftwire.address import Address

# gRPC uses the first variable of each list that is set.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")


def proxy_variable(target: str, authority: str | None = None) -> str | None:
    """Returns the name of the variable whose proxy a connection to `target` uses, or None.

    `authority` is the DNS name that `target` was resolved from, which `no_proxy` may list.
    """
    variable = _first_set(_PROXY_VARIABLES)
    if variable is None or not os.environ[variable] or target.startswith(("unix:", "unix-")):
        return None
    if _is_direct(target) or (authority and _is_direct(authority)):
        return None
    return variable


def proxy_notice(target: str, authority: str | None = None) -> str | None:
    """Returns a sentence that says that `target` is reached through a proxy, or None if it is not."""
    variable = proxy_variable(target, authority)
    if variable is None:
        return None
    # The variable's value is left out, because it can hold a password.
    return (
        f"Connections to {authority or target} go through the proxy in {variable}. To connect "
        "directly, add the host to no_proxy."
    )


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if name in os.environ), None)


def _is_direct(target: str) -> bool:
    """Returns whether every address in a gRPC target is this machine's, or is listed in no_proxy."""
    endpoints = target.rpartition("/")[2]
    for scheme in ("dns:", "ipv4:", "ipv6:"):
        endpoints = endpoints.removeprefix(scheme)
    addresses = [Address.try_parse(text) or Address(text, 0) for text in endpoints.split(",")]
    return all(_is_this_machine(address) or _is_exempt(address) for address in addresses)


def _is_this_machine(address: Address) -> bool:
    # A connection to 0.0.0.0 or [::] reaches this machine too.
    return address.is_loopback or (address.ip is not None and address.ip.is_unspecified)


def _is_exempt(address: Address) -> bool:
    """Returns whether no_proxy lists the host: by name, by its domain, by its network or as "*"."""
    variable = _first_set(_EXEMPTION_VARIABLES)
    entries = os.environ[variable].lower().replace(",", " ").split() if variable else []
    for entry in entries:
        if entry == "*" or address.host.lower().endswith(entry):
            return True
        with suppress(ValueError):  # The entry is not a network.
            if address.ip and address.ip in ipaddress.ip_network(entry, strict=False):
                return True
    return False
