"""Who may call a service: its side of TLS, and its bearer tokens."""

from __future__ import annotations

import hmac
import logging
import ssl
from collections.abc import Callable
from typing import Any

import grpc
from opentelemetry.metrics import Meter

from draftwire.address import Address
from draftwire.credentials import read_authorities, read_identity, read_tokens
from draftwire.watched import Watched
from draftwire_engine.errors import StartupError
from draftwire_serving.config import ServiceConfig

logger = logging.getLogger(__name__)

_OPEN_METHODS = "/grpc.health.v1.Health/"  # probes carry no token
TOKEN_NEEDED = "send a valid token as `authorization: Bearer TOKEN`"


def is_local(address: str) -> bool:
    """Returns whether only this machine can reach a listener at `address`."""
    parsed = Address.try_parse(address)
    return address.startswith("unix:") or (parsed is not None and parsed.is_loopback)


class Access:
    """Tokens and certificates are read again when their files change."""

    def __init__(self, config: ServiceConfig, meter: Meter) -> None:
        self._config = config
        try:
            self._tokens = Watched(lambda: read_tokens(config.token, config.token_file))
            self._pem = Watched(self._read_pem)
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from error
        self._refusals = meter.create_counter(
            "draftwire.auth.refusals", "{call}", "Calls that had no valid token."
        )
        self._refusals.add(0)

    def _read_pem(self) -> tuple[tuple[bytes, bytes], bytes | None] | None:
        config = self._config
        if not (config.tls_cert and config.tls_key):
            return None
        authorities = read_authorities(config.tls_client_ca) if config.tls_client_ca else None
        return read_identity(config.tls_cert, config.tls_key), authorities

    def warn_if_open(self, address: str) -> None:
        protected = self._tokens.value or self._pem.value or self._config.behind_mesh
        if not (protected or is_local(address)):
            logger.warning(
                "%s is reachable from other hosts with no TLS and no token. Set --tls-cert or "
                "--token-file, or --behind-mesh if a mesh does that job.",
                address,
            )

    def server_credentials(self) -> grpc.ServerCredentials | None:
        in_use = self._pem.value
        if in_use is None:
            return None

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            if (pem := self._pem.value) is None or pem == in_use:
                return None
            in_use = pem
            return grpc.ssl_server_certificate_configuration([pem[0]], pem[1])

        first = grpc.ssl_server_certificate_configuration([in_use[0]], in_use[1])
        fetcher: Any = renewed  # the stubs do not know that None keeps the certificate
        return grpc.dynamic_ssl_server_credentials(first, fetcher, in_use[1] is not None)

    def ssl_context(self) -> ssl.SSLContext | None:
        """The same TLS, for HTTP."""
        config = self._config
        if (in_use := self._pem.value) is None:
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
                current, in_use = build(), self._pem.value
            connection.context = current

        first.sni_callback = choose  # it runs at each handshake
        return first

    def allows(self, authorization: str) -> bool:
        scheme, _, offered = authorization.partition(" ")
        tokens, given = self._tokens.value, offered.strip().encode(errors="replace")
        known = any(hmac.compare_digest(given, token.encode()) for token in tokens)
        if not tokens or (known and scheme.lower() == "bearer"):
            return True
        self._refusals.add(1)
        return False


class TokenCheck(grpc.aio.ServerInterceptor):
    """It only picks a handler and wraps none, so streaming handlers work as they do without it."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: Any
    ) -> Any:
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if handler_call_details.method.startswith(_OPEN_METHODS) or self._access.allows(
            authorization
        ):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)
