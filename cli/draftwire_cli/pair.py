"""Runs the services as child processes."""

from __future__ import annotations

import dataclasses
import errno
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from draftwire import Credentials, transport
from draftwire.address import Address
from draftwire.v1.verifier_pb2 import GetModelInfoRequest, GetModelInfoResponse
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_cli.flags import ENVIRONMENT_PREFIX, fields_of
from draftwire_cli.pairing import Pairing
from draftwire_cli.process import LIFELINE
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig, VerifierConfig
from draftwire_serving.listener import GENERATION_SERVICE, LIVENESS, VERIFIER_SERVICE, health_of
from draftwire_serving.settings import flag_name

# How often a starting service is asked whether it is ready.
_POLL_SECONDS = 0.1
# How often a running pair is checked.
_WATCH_SECONDS = 0.5
# Beyond its grace period, a service needs up to 10 s to close its port and flush its telemetry.
_EXIT_SECONDS = 12.0
# In a pair, these settings apply only to the draft service, which is the one that clients call.
_CLIENT_FACING = {
    "listen",
    "health_listen",
    "metrics_listen",
    "behind_mesh",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "token",
    "extra_tokens",
    "token_file",
}


def free_address() -> str:
    """Returns a loopback address whose port is free.

    The port is left in TIME_WAIT, so for a minute the kernel gives it only to a process that asks
    for it by number.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as probe,
        socket.create_connection(probe.getsockname()),
    ):
        probe.accept()[0].close()
        return f"127.0.0.1:{probe.getsockname()[1]}"


def check_ports(config: DraftConfig) -> None:
    """Raises `StartupError` if a port that clients call is taken, or its address is another host's."""
    for name in ("listen", "http"):
        address = Address.try_parse(getattr(config, name) or "")
        if config.reuse_port or address is None:
            continue
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            socket.create_server((address.host, address.port), family=family).close()
        except OSError as error:
            # Any other problem is the service's to report, since it may resolve a name differently.
            if error.errno in (errno.EACCES, errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                problem = f"{flag_name(name)}: cannot listen on {address}: {error}"
                raise StartupError(problem) from error


def pair_configs(values: Mapping[str, Any]) -> tuple[VerifierConfig, DraftConfig]:
    """Splits the flags of `draftwire serve` into the two services' configs.

    The verifier gets a loopback port and a random token, so that only its draft service can call
    it.
    """
    address = free_address()
    token = secrets.token_hex(16)
    verifier = {
        name: value
        for name, value in fields_of(VerifierConfig, values).items()
        if name not in _CLIENT_FACING
    }
    metrics = values.get("verifier_metrics_listen")
    return (
        VerifierConfig(**verifier, listen=address, token=token, metrics_listen=metrics),
        DraftConfig(
            **fields_of(DraftConfig, values), verifier_address=address, verifier_token=token
        ),
    )


def _environment(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns a child's environment, with its settings as DRAFTWIRE_* variables.

    On a command line, tokens would be visible to every user of the machine.
    """
    environment = {**os.environ, LIFELINE: "1"}
    for name, value in settings.items():
        variable = ENVIRONMENT_PREFIX + name.upper()
        environment.pop(variable, None)
        if value is not None:
            environment[variable] = str(value)
    return environment


class Service:
    """Runs one service as a child process for the length of a `with` block.

    `on_log` receives each line of its standard error. `launcher` goes before its command, as
    `taskset` would. A verifier checks its `pairing` before it loads its weights.
    """

    def __init__(
        self,
        config: VerifierConfig | DraftConfig,
        log_level: str = "info",
        log_format: str = "text",
        on_log: Callable[[str], None] | None = None,
        launcher: Sequence[str] = (),
        pairing: Pairing | None = None,
    ) -> None:
        is_verifier = isinstance(config, VerifierConfig)
        self.name = "verifier" if is_verifier else "draft"
        self.config = config
        self.address = config.listen
        self._health_name = VERIFIER_SERVICE if is_verifier else GENERATION_SERVICE
        # -P: a folder in the working directory must not shadow an installed package.
        self._command = [*launcher, sys.executable, "-P", "-m", "draftwire_cli", self.name]
        self._settings = dataclasses.asdict(config) | {
            "log_level": log_level,
            "log_format": log_format,
        }
        self._pairing = pairing.as_environment() if pairing else {}
        self._on_log = on_log

    def __enter__(self) -> Self:
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE if self._on_log else None,
            env=_environment(self._settings) | self._pairing,
            encoding="utf-8",
            errors="replace",
            # Ctrl-C then reaches only the parent, which stops the services in order.
            process_group=0,
        )
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        return self

    def _read_log(self) -> None:
        if self._on_log and self.process.stderr:
            for line in self.process.stderr:
                self._on_log(line.rstrip())

    def check(self) -> None:
        """Raises `StartupError` if the process has exited."""
        status = self.process.poll()
        if status is not None:
            self._log_reader.join()
            raise StartupError(f"the {self.name} service exited with status {status}")

    def model_info(self) -> GetModelInfoResponse:
        """Asks this service, which must be a verifier, to describe its model."""
        with transport.channel(self.address) as channel:
            metadata = tuple(Credentials(token=self.config.token).metadata())
            return VerifierServiceStub(channel).GetModelInfo(
                GetModelInfoRequest(), metadata=metadata
            )

    def wait_ready(self, *others: Service) -> None:
        """Blocks until the service is ready. Raises if it, or one of `others`, exits first."""
        with transport.channel(self.config.health_listen or self.address) as channel:
            while not health_of(channel, self._health_name):
                for service in (self, *others):
                    service.check()
                time.sleep(_POLL_SECONDS)

    def __exit__(self, *_: object) -> None:
        # Leaving this block closes the pipes and waits for the process.
        with self.process:
            self.process.terminate()
            try:
                self.process.wait(self.config.grace_period + _EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
            self._log_reader.join()


class Pair:
    """Runs a verifier and its draft service as child processes, for the length of a `with` block."""

    def __init__(
        self,
        verifier: VerifierConfig,
        draft: DraftConfig,
        pairing: Pairing | None = None,
        **logging: Any,
    ) -> None:
        self.verifier = Service(verifier, pairing=pairing or Pairing(draft), **logging)
        self.draft = Service(draft, **logging)
        self.models = [(verifier.target_model, verifier.target_revision)]
        if draft.draft_model:
            self.models.append((draft.draft_model, draft.draft_revision))

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.verifier)
            stack.enter_context(self.draft)
            self._stack = stack.pop_all()
        return self

    def wait_ready(self) -> None:
        """Blocks until the pair can generate."""
        self.draft.wait_ready(self.verifier)

    def watch(self) -> None:
        """Blocks until either service exits or the verifier fails liveness, then raises.

        An orchestrator's probes reach only the draft service, so the verifier's liveness is checked
        here.
        """
        with transport.channel(self.verifier.address) as channel:
            while True:
                self.verifier.check()
                self.draft.check()
                if health_of(channel, LIVENESS) is False:
                    raise StartupError("the verifier service is no longer alive")
                time.sleep(_WATCH_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
