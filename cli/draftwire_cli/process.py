"""What a service's process needs around the service: environment, logging and signals."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager
from typing import Any

from draftwire.errors import StartupError

LIFELINE = "DRAFTWIRE_LIFELINE"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ENVIRONMENT = {
    # Long enough to bridge the Python between two kernels, short enough not to spin against the
    # other service after a pass. OpenMP reads it once, when torch is imported.
    "GOMP_SPINCOUNT": "30000",
    "GRPC_VERBOSITY": "ERROR",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


def prepare(log_level: str) -> None:
    """Call before torch is imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in (
        "draftwire",
        "draftwire_accept",
        "draftwire_draft",
        "draftwire_engine",
        "draftwire_verifier",
    ):
        logging.getLogger(package).setLevel(log_level.upper())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if os.environ.get(LIFELINE):
        threading.Thread(target=_follow_parent, name="lifeline", daemon=True).start()


def _follow_parent() -> None:
    """The parent holds our standard input open, so we stop even if it is killed."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def exit_on_signals(status: int = 0) -> None:
    """Turns them into SystemExit, so that child processes are stopped on the way out."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: sys.exit(status))


async def _serve(service: AbstractAsyncContextManager[Any]) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    async with service as running:
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a pass
        await running.loop_ended


def serve_until_signalled(service: AbstractAsyncContextManager[Any]) -> None:
    status = 0
    try:
        asyncio.run(_serve(service))
    except asyncio.CancelledError:
        pass
    except StartupError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    # A load may still be running in native code, where normal finalisation would abort or wait.
    sys.stderr.flush()
    os._exit(status)
