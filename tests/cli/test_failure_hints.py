"""The hint that the commands add to a failed call."""

import grpc
import pytest
from click.testing import CliRunner

from draftwire_cli.generate import failure, generate

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


def message_for(code, details):
    error = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
    return failure(error, "host:1").message


@pytest.mark.parametrize(
    ("code", "details", "hint"),
    [
        (grpc.StatusCode.UNAUTHENTICATED, "send a valid token", "--token-file"),
        (UNAVAILABLE, "OPENSSL_internal:CERTIFICATE_VERIFY_FAILED: unable to get", "--tls-ca"),
        (UNAVAILABLE, "UNAUTHENTICATED: Hostname Verification Check failed.", "--tls-name"),
        (UNAVAILABLE, "ipv4:127.0.0.1:1: Socket closed", "need --tls"),
        (UNAVAILABLE, "OPENSSL_internal:WRONG_VERSION_NUMBER: OK", "host:1 answers without TLS"),
        (UNAVAILABLE, "Cannot check peer: missing selected ALPN property.", "an HTTPS port"),
        (grpc.StatusCode.UNIMPLEMENTED, "Method not found!", "not a verifier"),
        (UNAVAILABLE, "Connection refused", "running and ready?"),
    ],
)
def test_the_hint_names_the_likely_cause(code, details, hint):
    message = message_for(code, details)
    assert message.startswith(f"{code.name}: {details} (")
    assert hint in message


def test_an_error_that_explains_itself_gets_no_hint():
    assert message_for(grpc.StatusCode.NOT_FOUND, "no such model") == "NOT_FOUND: no such model"


def test_a_url_in_place_of_an_address_is_refused():
    result = CliRunner().invoke(generate, ["--address", "https://127.0.0.1:1", "Hi"])
    assert result.exit_code == 2
    assert "is a URL; give only HOST:PORT" in result.output
