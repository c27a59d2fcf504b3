"""A client's TLS settings and bearer token, and readers for the files that hold them."""

from __future__ import annotations

import re
import ssl
from os import PathLike
from pathlib import Path

import grpc

from draftwire.watched import Watched

File = str | PathLike[str]
# Printable ASCII with no spaces, which any HTTP header can carry.
_TOKEN = re.compile(r"[!-~]+")


def read_tokens(token: str | None, path: File | None) -> list[str]:
    """Returns `token` if it is given, followed by the tokens in the file, one to a line."""
    lines = Path(path).read_text("utf-8-sig", "replace").splitlines() if path else []
    listed = [line.strip() for line in lines if line.strip()]
    if path and not listed:
        raise ValueError(f"{path} holds no token")
    tokens = listed if token is None else [token.strip(), *listed]
    if not all(map(_TOKEN.fullmatch, tokens)):
        raise ValueError("a token must be printable ASCII with no spaces, and not empty")
    return tokens


def read_identity(cert: File, key: File) -> tuple[bytes, bytes]:
    """Returns a PEM private key and its certificate chain.

    They are checked here, because gRPC would accept a bad pair and then fail every handshake.
    """
    key_pem = Path(key).read_bytes()
    chain_pem = Path(cert).read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(f"{cert} and {key} are not a PEM certificate and its plain key") from None
    return key_pem, chain_pem


def read_authorities(path: File) -> bytes:
    """Returns the PEM certificates of the authorities to trust, after checking that they parse."""
    authorities = Path(path).read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError(f"{path} holds no PEM certificate") from None
    return authorities


class Credentials:
    """A client's TLS settings and bearer token. Giving any TLS argument turns TLS on.

    Without `tls_ca`, the public authorities are trusted. `tls_name` is the name that the server's
    certificate must have, if that differs from the address. The first line of `token_file` is the
    token to send. Files are read again when they change.
    """

    def __init__(
        self,
        *,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_name: str | None = None,
        client_cert: File | None = None,
        client_key: File | None = None,
        token: str | None = None,
        token_file: File | None = None,
    ) -> None:
        if bool(client_cert) != bool(client_key):
            raise ValueError("a client certificate and its key go together")
        if token is not None and token_file:
            raise ValueError("give a token or a token file, not both")

        def read_pem() -> tuple[bytes | None, ...]:
            identity = read_identity(client_cert, client_key) if client_cert and client_key else ()
            return (read_authorities(tls_ca) if tls_ca else None, *identity)

        self.tls_name = tls_name
        self._uses_tls = bool(tls or tls_ca or tls_name or client_cert)
        self._pem = Watched(read_pem)
        self._tokens = Watched(lambda: read_tokens(token, token_file))

    @property
    def version(self) -> int:
        """A number that changes when a certificate is renewed.

        A channel keeps the certificates that it was opened with, so open a new one then.
        """
        return hash(self._pem.value)

    def for_channel(self) -> grpc.ChannelCredentials | None:
        """Returns gRPC's channel credentials, or None for plain text."""
        return grpc.ssl_channel_credentials(*self._pem.value) if self._uses_tls else None

    def metadata(self) -> list[tuple[str, str]]:
        """Returns the headers that carry the token, if there is one."""
        return [("authorization", f"Bearer {token}") for token in self._tokens.value[:1]]
