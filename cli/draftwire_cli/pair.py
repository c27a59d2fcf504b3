"""Runs the services as child processes."""

from __future__ import annotations

import dataclasses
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
from draftwire.v1.verifier_pb2 import GetModelInfoRequest, GetModelInfoResponse
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_cli.flags import ENVIRONMENT_PREFIX, fields_of
from draftwire_cli.process import LIFELINE
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig, VerifierConfig
from draftwire_serving.listener import GENERATION_SERVICE, VERIFIER_SERVICE, health_of

_POLL_SECONDS, _WATCH_SECONDS, _EXIT_SECONDS = 0.1, 0.5, 12.0
_OUTWARD = {
    *("listen", "health_listen", "metrics_listen", "behind_mesh"),
    *("tls_cert", "tls_key", "tls_client_ca", "token", "token_file"),
}


def free_address() -> str:
    """It is left in TIME_WAIT, so that for a minute the kernel gives it only to whoever names it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as probe,
        socket.create_connection(probe.getsockname()),
    ):
        probe.accept()[0].close()
        return f"127.0.0.1:{probe.getsockname()[1]}"


def pair_configs(values: Mapping[str, Any]) -> tuple[VerifierConfig, DraftConfig]:
    """Listeners and access are the draft service's. The verifier takes calls from it alone."""
    inner, token = free_address(), secrets.token_hex(16)
    verifier = {k: v for k, v in fields_of(VerifierConfig, values).items() if k not in _OUTWARD}
    metrics = values.get("verifier_metrics_listen")
    return (
        VerifierConfig(**verifier, listen=inner, token=token, metrics_listen=metrics),
        DraftConfig(**fields_of(DraftConfig, values), verifier_address=inner, verifier_token=token),
    )


def _environment(settings: Mapping[str, Any]) -> dict[str, str]:
    """Settings travel in variables, since a command line would show tokens to every user."""
    environment = {**os.environ, LIFELINE: "1"}
    for name, value in settings.items():
        variable = ENVIRONMENT_PREFIX + name.upper()
        environment.pop(variable, None)
        if value is not None:
            environment[variable] = str(value)
    return environment


class Service:
    """One service's process, from entry to exit. With `on_log`, that gets its standard error."""

    def __init__(
        self,
        config: VerifierConfig | DraftConfig,
        log_level: str = "info",
        log_format: str = "text",
        on_log: Callable[[str], None] | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        is_verifier = isinstance(config, VerifierConfig)
        self.name = "verifier" if is_verifier else "draft"
        self.config, self.address = config, config.listen
        self._health_name = VERIFIER_SERVICE if is_verifier else GENERATION_SERVICE
        # -P: a folder in the working directory must not shadow an installed package.
        self._command = [*launcher, sys.executable, "-P", "-m", "draftwire_cli", self.name]
        self._settings = dataclasses.asdict(config) | {
            "log_level": log_level,
            "log_format": log_format,
        }
        self._on_log = on_log

    def __enter__(self) -> Self:
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE if self._on_log else None,
            env=_environment(self._settings),
            encoding="utf-8",
            errors="replace",
            process_group=0,  # Ctrl-C reaches only the parent, which stops the services in order
        )
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        return self

    def _read_log(self) -> None:
        if self._on_log and self.process.stderr:
            for line in self.process.stderr:
                self._on_log(line.rstrip())

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            self._log_reader.join()
            raise StartupError(f"the {self.name} service exited with status {status}")

    def model_info(self) -> GetModelInfoResponse:
        """Of a verifier."""
        with transport.channel(self.address) as channel:
            metadata = tuple(Credentials(token=self.config.token).metadata())
            return VerifierServiceStub(channel).GetModelInfo(
                GetModelInfoRequest(), metadata=metadata
            )

    def wait_ready(self, *others: Service) -> None:
        with transport.channel(self.config.health_listen or self.address) as channel:
            while not health_of(channel, self._health_name):
                for service in (self, *others):
                    service.check()
                time.sleep(_POLL_SECONDS)

    def __exit__(self, *_: object) -> None:
        with self.process:  # closes the pipes, and waits
            self.process.terminate()
            try:
                self.process.wait(self.config.grace_period + _EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
            self._log_reader.join()


class Pair:
    """A verifier and its draft service. If either ends, the other is stopped."""

    def __init__(self, verifier: VerifierConfig, draft: DraftConfig, **logging: Any) -> None:
        self.verifier, self.draft = Service(verifier, **logging), Service(draft, **logging)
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
        self.draft.wait_ready(self.verifier)

    def watch(self) -> None:
        """Probes reach only the draft service, so the verifier's liveness is checked here."""
        with transport.channel(self.verifier.address) as channel:
            while True:
                self.verifier.check()
                self.draft.check()
                if health_of(channel, "") is False:
                    raise StartupError("the verifier service is no longer alive")
                time.sleep(_WATCH_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
