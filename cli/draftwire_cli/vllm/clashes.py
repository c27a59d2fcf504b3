"""The rules for those of vLLM's flags whose meaning or default differs from that of ours."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping

from draftwire.address import Address
from draftwire_cli.flags import ENVIRONMENT_PREFIX
from draftwire_cli.pair import free_address
from draftwire_cli.vllm.arguments import Given, Source
from draftwire_cli.vllm.translation import Translation
from draftwire_serving.config import DraftConfig

_DEFAULT_HOST = "0.0.0.0"
_DEFAULT_PORT = "8000"
_HTTP_VARIABLE = f"{ENVIRONMENT_PREFIX}HTTP"
# The values of Python's ssl.CERT_NONE and ssl.CERT_REQUIRED.
_NO_CLIENT_CERTIFICATE = "0"
_REQUIRED_CLIENT_CERTIFICATE = "2"


def renamed(names: Mapping[str, str]) -> Callable[[str], str]:
    """Returns a converter from vLLM's names for a flag's values to ours."""

    def convert(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} is not supported; these are: {', '.join(names)}")
        return names[name]

    return convert


def _http_address(translation: Translation) -> str:
    """Takes a missing half from --http, so that --port alone never opens a loopback server."""
    ours = Address.try_parse(translation.value_of("--http") or os.environ.get(_HTTP_VARIABLE, ""))
    host = translation.value_of("--host") or (ours.host if ours else _DEFAULT_HOST)
    port = translation.value_of("--port", str(ours.port) if ours else _DEFAULT_PORT)
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"--port must be a number below 65536, and is {port!r}")
    return str(Address(host.strip("[]"), int(port)))


def host_and_port(given: Given, translation: Translation) -> None:
    """Together they are --http. The defaults are 0.0.0.0 and 8000."""
    translation.set("http", _http_address(translation), given)
    if given.name == "--port" and given.value != _DEFAULT_PORT:
        # Servers on one machine differ only in --port, so they cannot all have gRPC's default port.
        translation.set("listen", free_address(), Given(given.name, given.value, Source.DEFAULT))


def model(given: Given, translation: Translation) -> None:
    """--target-model, with vLLM's defaults: HTTP on 0.0.0.0:8000, and a long queue."""
    translation.set("target_model", given.value, given)
    default = Given(given.name, given.value, Source.DEFAULT)
    translation.set("http", f"{_DEFAULT_HOST}:{_DEFAULT_PORT}", default)
    # vLLM's queue has no limit, so as many requests may queue as can be open.
    translation.set("max_queued", DraftConfig.max_streams, default)
    if translation.given.keys().isdisjoint(("--speculative-config", "--lookup", "--draft-model")):
        text = "Prompt lookup guesses tokens, which cannot change the output. --no-lookup turns it off."
        translation.notes.append((logging.INFO, text))


def max_num_seqs(given: Given, translation: Translation) -> None:
    """--max-running. --max-streams grows to leave as much room again for a queue."""
    translation.set("max_running", given.value, given)
    if given.value.isdecimal() and 2 * int(given.value) > DraftConfig.max_streams:
        default = Given(given.name, given.value, Source.DEFAULT)
        translation.set("max_streams", 2 * int(given.value), default)


def gpu_memory_utilization(given: Given, translation: Translation) -> None:
    """--memory-fraction, less what a draft model on that GPU takes. No effect on a CPU."""
    exact = ("--kv-cache-memory-bytes", "VLLM_CPU_KVCACHE_SPACE", "--cache-size")
    if winner := next((name for name in exact if name in translation.given), None):
        translation.note(given, f"has no effect: {winner} sets the cache's size.")
    else:
        translation.set("gpu_memory_utilization", given.value, given)


def api_keys(given: Given, translation: Translation) -> None:
    """--token. With several keys, any one of them is accepted."""
    if (token := translation.given.get("--token")) and token.source > given.source:
        return
    first, *others = given.value
    translation.set("token", first, given)
    if others:
        translation.set("extra_tokens", " ".join(others), given)


def certificate(given: Given, translation: Translation) -> None:
    """--tls-cert. Without --ssl-keyfile, it must hold the key too."""
    translation.set("tls_cert", given.value, given)
    translation.set("tls_key", given.value, Given(given.name, given.value, Source.DEFAULT))


def client_authorities(given: Given, translation: Translation) -> None:
    """--tls-client-ca, but only with --ssl-cert-reqs 2."""
    if translation.value_of("--ssl-cert-reqs") == _REQUIRED_CLIENT_CERTIFICATE:
        translation.set("tls_client_ca", given.value, given)
    else:
        text = "has no effect without --ssl-cert-reqs 2: clients need no certificate."
        translation.note(given, text, logging.WARNING)


def client_certificates(given: Given, translation: Translation) -> None:
    """2 requires a client certificate from --ssl-ca-certs, and 0 asks for none."""
    if given.value not in (_NO_CLIENT_CERTIFICATE, _REQUIRED_CLIENT_CERTIFICATE):
        raise ValueError("a client certificate is either required (2) or not asked for (0)")
    has_authorities = not translation.given.keys().isdisjoint(("--ssl-ca-certs", "--tls-client-ca"))
    if given.value == _REQUIRED_CLIENT_CERTIFICATE and not has_authorities:
        raise ValueError("2 needs --ssl-ca-certs")


def same_as(*flags: str) -> Callable[[Given, Translation], None]:
    """Returns the rule for a flag that may only repeat the value of one of `flags`."""

    def check(given: Given, translation: Translation) -> None:
        if given.value not in map(translation.value_of, flags):
            raise ValueError(
                f"it must equal {flags[0]}, since the tokenizer and code come with the weights"
            )

    check.__doc__ = f"Refused unless it equals {flags[0]}."
    return check


def load_format(given: Given, translation: Translation) -> None:
    """No effect, since weights are read from the checkpoint's files. dummy is refused."""
    if given.value in ("dummy", "gguf", "bitsandbytes"):
        raise ValueError(f"{given.value} would not serve the checkpoint's own safetensors weights")
    translation.note(given, "has no effect: transformers reads the checkpoint's files.")
