"""Starts the engine's host. Importing this module imports neither torch nor a gRPC channel."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftwire_engine.watchdog import StepWatchdog
from draftwire_serving.config import VerifierConfig
from draftwire_serving.phases import importing

if TYPE_CHECKING:
    from draftwire_verifier.core.engine import Engine
    from draftwire_verifier.loading import Preflight

logger = logging.getLogger(__name__)

# How long the engine has to exit after its channel closes, before it is killed.
_EXIT_SECONDS = 3.0
# From linux/prctl.h: the signal that a process gets when its parent ends.
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class EngineChannel:
    """One end of what joins the two sides: a socket for each direction, and the engine's watchdog."""

    commands: socket.socket
    outputs: socket.socket
    watchdog: StepWatchdog

    def close(self) -> None:
        self.commands.close()
        self.outputs.close()


@dataclass(frozen=True)
class LaunchedEngine:
    """The service's hold on its engine, which ends when the channel closes."""

    channel: EngineChannel
    wait_for_exit: Callable[[], None]
    # The engine, once it is loaded, if it runs in this process.
    local: Callable[[], Engine | None] = lambda: None


def _channel_ends() -> tuple[EngineChannel, EngineChannel]:
    commands = socket.socketpair()
    outputs = socket.socketpair()
    watchdog = StepWatchdog()
    return (
        EngineChannel(commands[0], outputs[0], watchdog),
        EngineChannel(commands[1], outputs[1], watchdog),
    )


def fork_engine(config: VerifierConfig, preflight: Preflight | None = None) -> LaunchedEngine:
    """Starts the engine in a child process. Call it before gRPC, OpenMP or a GPU is in use."""
    ours, theirs = _channel_ends()
    pid = os.fork()
    if pid == 0:
        ours.close()
        _be_the_child(config, theirs, preflight)
    theirs.close()

    def wait_for_exit() -> None:
        killer = threading.Timer(_EXIT_SECONDS, os.kill, (pid, signal.SIGKILL))
        killer.start()
        _, status = os.waitpid(pid, 0)
        killer.cancel()
        if os.WIFSIGNALED(status):
            name = signal.Signals(os.WTERMSIG(status)).name
            logger.error("The engine's process was ended by %s.", name)

    return LaunchedEngine(ours, wait_for_exit)


def _be_the_child(
    config: VerifierConfig, channel: EngineChannel, preflight: Preflight | None
) -> None:
    # Signals are for the service, which needs its engine while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # An engine that is stuck in native code would not notice that its channel has closed.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        with importing("transformers"):
            from draftwire_verifier.process.host import EngineHost

        # A load may be running in native code, where normal finalisation would abort or wait.
        host = EngineHost(config, channel, on_closed=lambda: _exit(0), preflight=preflight)
        host.run(freeze_heap=True)
    except BaseException:
        logger.exception("The engine's process failed.")
    finally:
        _exit(1)


def _exit(status: int) -> None:
    """Writes the logs that are waiting, and ends the process with no other finalisation."""
    logging.shutdown()
    os._exit(status)


def start_engine_thread(config: VerifierConfig) -> LaunchedEngine:
    """Starts the engine on a thread, for a program that is already using gRPC and so cannot fork."""
    from draftwire_verifier.process.host import EngineHost

    ours, theirs = _channel_ends()
    host = EngineHost(config, theirs)
    thread = threading.Thread(target=host.run, name="engine", daemon=True)
    thread.start()
    return LaunchedEngine(ours, lambda: thread.join(_EXIT_SECONDS), lambda: host.engine)
