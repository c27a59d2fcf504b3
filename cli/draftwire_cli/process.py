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

from draftwire_engine.errors import StartupError
from draftwire_serving.telemetry.logs import FORMATTERS

logger = logging.getLogger(__name__)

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


def prepare(log_level: str, log_format: str = "text") -> None:
    """Call before torch is imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATTERS[log_format]())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in (
        "draftwire",
        "draftwire_accept",
        "draftwire_draft",
        "draftwire_engine",
        "draftwire_serving",
        "draftwire_speculation",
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

    def stop(number: int) -> None:
        if not task.cancelling():
            task.cancel()
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait for the streams
            os._exit(130)

    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    async with service as running:
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a pass
        for ended in (await asyncio.wait(running.vital, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()


def serve_until_signalled(service: AbstractAsyncContextManager[Any]) -> None:
    status = 1
    try:
        asyncio.run(_serve(service))
    except asyncio.CancelledError:
        status = 0
    except StartupError as error:
        logger.error("%s", error)
    except Exception:
        logger.exception("The service failed.")
    # A load may still be running in native code, where normal finalisation would abort or wait.
    sys.stderr.flush()
    os._exit(status)
