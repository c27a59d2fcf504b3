"""Access control for a service: server-side TLS and bearer tokens."""

from __future__ import annotations

import hmac
import logging
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
from opentelemetry.metrics import Meter

from draftwire.address import Address
from draftwire.credentials import read_authorities, read_identity, read_tokens
from draftwire.watched import Watched
from draftwire_engine.errors import StartupError
from draftwire_serving.config import ServiceConfig

logger = logging.getLogger(__name__)

# Health checks need no token, because Kubernetes' probes cannot send one.
_OPEN_METHODS = "/grpc.health.v1.Health/"
TOKEN_NEEDED = "send a valid token as `authorization: Bearer TOKEN`"


def is_local(address: str) -> bool:
    """Returns whether only this machine can reach a listener at `address`."""
    parsed = Address.try_parse(address)
    return address.startswith("unix:") or (parsed is not None and parsed.is_loopback)


def _has_token(authorization: str, tokens: list[str]) -> bool:
    scheme, _, offered = authorization.partition(" ")
    given = offered.strip().encode(errors="replace")
    known = any(hmac.compare_digest(given, token.encode()) for token in tokens)
    return known and scheme.lower() == "bearer"


class _ServerPem(NamedTuple):
    """The contents of the server's TLS files."""

    key_and_chain: tuple[bytes, bytes]
    client_authorities: bytes | None

    def for_grpc(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [self.key_and_chain], self.client_authorities
        )


class Access:
    """A service's certificates and accepted tokens. Both are read again when their files change."""

    def __init__(self, config: ServiceConfig, meter: Meter) -> None:
        self._config = config
        try:
            self._tokens = Watched(self._read_tokens)
            self._pem = Watched(self._read_pem)
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from error
        self._refusals = meter.create_counter(
            "draftwire.auth.refusals", "{call}", "Calls that had no valid token."
        )
        self._refusals.add(0)

    def _read_tokens(self) -> list[str]:
        config = self._config
        tokens = read_tokens(config.token, config.token_file)
        for extra in (config.extra_tokens or "").split():
            tokens += read_tokens(extra, None)
        return tokens

    def _read_pem(self) -> _ServerPem | None:
        config = self._config
        if not (config.tls_cert and config.tls_key):
            return None
        authorities = read_authorities(config.tls_client_ca) if config.tls_client_ca else None
        return _ServerPem(read_identity(config.tls_cert, config.tls_key), authorities)

    def warn_if_open(self, address: str) -> None:
        """Logs a warning if other hosts can call `address` with no TLS, token or mesh."""
        protected = self._tokens.value or self._pem.value or self._config.behind_mesh
        if not (protected or is_local(address)):
            logger.warning(
                "%s is reachable from other hosts with no TLS and no token. Set --tls-cert or "
                "--token-file, or --behind-mesh if a mesh does that job.",
                address,
            )

    def server_credentials(self) -> grpc.ServerCredentials | None:
        """Returns the TLS credentials for the gRPC server, or None for plain text."""
        in_use = self._pem.value
        if in_use is None:
            return None

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            pem = self._pem.value
            if pem is None or pem == in_use:
                return None
            in_use = pem
            return pem.for_grpc()

        # gRPC's type stubs do not know that returning None keeps the current certificate.
        fetcher: Any = renewed
        require_client_cert = in_use.client_authorities is not None
        return grpc.dynamic_ssl_server_credentials(in_use.for_grpc(), fetcher, require_client_cert)

    def ssl_context(self) -> ssl.SSLContext | None:
        """Returns the same TLS settings for the HTTP server, or None for plain text."""
        config = self._config
        in_use = self._pem.value
        if in_use is None:
            return None

        def build() -> ssl.SSLContext:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(str(config.tls_cert), config.tls_key)
            if config.tls_client_ca:
                context.load_verify_locations(config.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
            return context

        first = build()
        current = first

        def choose(connection: Any, *_: object) -> None:
            nonlocal in_use, current
            if self._pem.value != in_use:
                current = build()
                in_use = self._pem.value
            connection.context = current

        # The callback runs at each handshake, so it can swap in a renewed certificate.
        first.sni_callback = choose
        return first

    def allows(self, *authorizations: str) -> bool:
        """Returns whether a call with any of these `authorization` values may proceed. It counts refusals."""
        tokens = self._tokens.value
        if not tokens or any(_has_token(value, tokens) for value in authorizations):
            return True
        self._refusals.add(1)
        return False


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses gRPC calls that have no valid bearer token.

    It chooses a handler and wraps none, so streaming handlers behave exactly as they do without it.
    """

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: Any
    ) -> Any:
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_open = handler_call_details.method.startswith(_OPEN_METHODS)
        if is_open or self._access.allows(authorization):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)
