"""Runs the services as child processes."""

from __future__ import annotations

import dataclasses
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

from draftwire import transport
from draftwire.config import DraftConfig, VerifierConfig
from draftwire.errors import StartupError
from draftwire.serving import GENERATION_SERVICE, SHUTDOWN_GRACE_SECONDS, VERIFIER_SERVICE, is_ready
from draftwire.v1.verifier_pb2 import GetModelInfoRequest, GetModelInfoResponse
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_cli.process import LIFELINE

_POLL_SECONDS = 0.1


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _arguments(config: VerifierConfig | DraftConfig) -> list[str]:
    arguments = []
    for field, value in dataclasses.asdict(config).items():
        name = field.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            arguments.append(f"--{name}={value}")
    return arguments


class Service:
    """One service's process, from entry to exit. With `on_log`, that gets its standard error."""

    def __init__(
        self,
        config: VerifierConfig | DraftConfig,
        log_level: str = "info",
        on_log: Callable[[str], None] | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        is_verifier = isinstance(config, VerifierConfig)
        self.name = "verifier" if is_verifier else "draft"
        self.address = config.listen
        self._health_name = VERIFIER_SERVICE if is_verifier else GENERATION_SERVICE
        # -P: a folder in the working directory must not shadow an installed package.
        self._command = [*launcher, sys.executable, "-P", "-m", "draftwire_cli", self.name]
        self._command += [*_arguments(config), f"--log-level={log_level}"]
        self._on_log = on_log

    def __enter__(self) -> Self:
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE if self._on_log else None,
            env={**os.environ, LIFELINE: "1"},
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
            return VerifierServiceStub(channel).GetModelInfo(GetModelInfoRequest())

    def wait_ready(self, *others: Service) -> None:
        with transport.channel(self.address) as channel:
            while not is_ready(channel, self._health_name):
                for service in (self, *others):
                    service.check()
                time.sleep(_POLL_SECONDS)

    def __exit__(self, *_: object) -> None:
        with self.process:  # closes the pipes, and waits
            self.process.terminate()
            try:
                self.process.wait(SHUTDOWN_GRACE_SECONDS + 5)
            except subprocess.TimeoutExpired:
                self.process.kill()
            self._log_reader.join()


class Pair:
    """A verifier and its draft service. If either ends, the other is stopped."""

    def __init__(
        self,
        verifier: VerifierConfig,
        draft: DraftConfig,
        log_level: str = "info",
        on_log: Callable[[str], None] | None = None,
    ) -> None:
        self.models = [name for name in (verifier.target_model, draft.draft_model) if name]
        self.verifier = Service(verifier, log_level, on_log)
        self.draft = Service(draft, log_level, on_log)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.verifier)
            stack.enter_context(self.draft)
            self._stack = stack.pop_all()
        return self

    def wait_ready(self) -> None:
        self.draft.wait_ready(self.verifier)

    def watch(self) -> None:
        while True:
            self.verifier.check()
            self.draft.check()
            time.sleep(2 * _POLL_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
