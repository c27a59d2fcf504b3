"""Explains a gRPC connection that failed because of its TLS settings."""

from __future__ import annotations

# gRPC has one status for every failure to connect, so only its message tells them apart.
_HINTS = {
    "CERTIFICATE_VERIFY_FAILED": (
        "is the certificate of {address} in date, and signed by an authority in {flag}tls-ca?"
    ),
    "Hostname Verification Check failed": (
        "does the certificate of {address} name that host, or the one in {flag}tls-name?"
    ),
    "WRONG_VERSION_NUMBER": "{address} answers without TLS; was it started with --tls-cert?",
    "missing selected ALPN property": "is {address} an HTTPS port, and not a gRPC one?",
    "Socket closed": "is {address} running, and does it need {flag}tls or {flag}client-cert?",
}


def tls_hint(details: str, address: str, flag_prefix: str = "--") -> str | None:
    """Returns a question that points to the likely mistake, if an error's `details` show one.

    `flag_prefix` begins the names of the caller's TLS flags.
    """
    for symptom, hint in _HINTS.items():
        if symptom in details:
            return hint.format(address=address, flag=flag_prefix)
    return None
