"""What a service's process needs around the service: environment, logging and signals."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import platform
import resource
import signal
import sys
import threading
import time
from contextlib import AbstractAsyncContextManager, suppress
from importlib import metadata
from typing import Any

from draftwire_engine.errors import StartupError
from draftwire_serving.settings import Config
from draftwire_serving.telemetry.logs import FORMATTERS, NonBlockingHandler

logger = logging.getLogger(__name__)

# Set for a child service, which must stop when its parent closes its standard input.
LIFELINE = "DRAFTWIRE_LIFELINE"
_STARTED = time.monotonic()
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ENVIRONMENT = {
    # How long OpenMP's threads spin before they sleep: long enough to span the Python code between
    # two kernels, and short enough to leave the cores to the other service after a pass.
    "GOMP_SPINCOUNT": "30000",
    # In KiB. ROCm pins a larger copy's source in place, which for a mapped checkpoint stalls the GPU
    # at each tensor, and leaves a private copy of the whole file in the host's memory.
    "GPU_PINNED_MIN_XFER_SIZE": str(4 << 20),
    "GRPC_VERBOSITY": "ERROR",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
# For tensor parallelism only, since the first costs some of each GPU's memory.
RANK_ENVIRONMENT = {
    # Without it, RCCL refuses to start on an MI300 or MI350 whose firmware is old or cannot be read.
    "HSA_NO_SCRATCH_RECLAIM": "1",
    # A rank can launch an eager collective while its last graph still runs. NCCL allows that by
    # default, and some releases of RCCL do not.
    "NCCL_GRAPH_MIXING_SUPPORT": "1",
}
# Loopback, in the forms that gRPC and Python's HTTP clients recognise in no_proxy.
_LOOPBACK = "localhost,127.0.0.1,127.0.0.0/8,::1"


def replace_closed_streams() -> None:
    """Opens the null device in place of each standard stream that was closed at start.

    Otherwise a socket would get that descriptor, and with it whatever native code prints.
    """
    # In this order, each gets its own descriptor, which is the lowest that is free.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115


def exempt_loopback_from_proxies() -> None:
    """Adds loopback to no_proxy, for libraries that open their own connections, as exporters do."""
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return
    os.environ.setdefault("no_proxy", os.environ.get("NO_PROXY", ""))
    for name in ("no_proxy", "no_grpc_proxy"):
        # "*" exempts every host, but only when it stands alone.
        if (exempt := os.environ.get(name)) not in (None, "*"):
            os.environ[name] = ",".join(filter(None, (exempt, _LOOPBACK)))


def _raise_open_file_limit() -> None:
    """Raises the soft limit on open files to the hard one. The usual 1,024 is below --max-streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS refuses its own hard limit, which is infinite.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def set_environment(tensor_parallel: int = 1) -> None:
    """Sets the variables that tune and quieten the libraries, where the user has not set them."""
    for name, value in (_ENVIRONMENT | (RANK_ENVIRONMENT if tensor_parallel > 1 else {})).items():
        os.environ.setdefault(name, value)


def prepare(log_level: str, log_format: str = "text", tensor_parallel: int = 1) -> None:
    """Sets up the environment, limits and logging of a process that will run a model.

    Call it before torch is imported, because OpenMP and ROCm read their variables only once.
    """
    set_environment(tensor_parallel)
    _raise_open_file_limit()
    handler = NonBlockingHandler(sys.__stderr__.fileno() if sys.__stderr__ else None)
    handler.setFormatter(FORMATTERS[log_format]())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in (
        "draftwire",
        "draftwire_accept",
        "draftwire_cli",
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
        threading.Thread(target=_stop_with_parent, name="lifeline", daemon=True).start()


def log_start(service: str, config: Config) -> None:
    """Logs the version, and the settings that differ from the defaults."""
    try:
        version = metadata.version("draftwire")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    flags = " ".join(config.changed_flags()) or "no flags"
    python = platform.python_version()
    logger.info("Starting the %s of Draftwire %s on Python %s: %s", service, version, python, flags)


def _stop_with_parent() -> None:
    """Sends this process SIGTERM when standard input closes, even if the parent was killed."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def exit_on_signals(status: int = 0) -> None:
    """Turns SIGINT and SIGTERM into SystemExit, so that child processes are stopped on exit."""
    for number in _SIGNALS:
        signal.signal(number, lambda *_: sys.exit(status))


async def _serve(service: AbstractAsyncContextManager[Any]) -> None:
    """Runs the service until a signal cancels this task, or vital work fails."""
    task = asyncio.current_task()
    assert task is not None

    def stop(number: int) -> None:
        if not task.cancelling():
            task.cancel()
        elif number == signal.SIGINT:
            # A second Ctrl-C does not wait for the streams to drain.
            os._exit(130)

    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    async with service as running:
        # A full garbage collection over torch's and transformers' objects would stall a pass.
        gc.freeze()
        # Until a full collection has recounted, the frozen objects would put off the next one.
        gc.collect()
        logger.info("Start-up took %.1f s in all.", time.monotonic() - _STARTED)
        ended, _ = await asyncio.wait(running.vital, return_when=asyncio.FIRST_COMPLETED)
        for work in ended:
            work.result()


def serve_until_signalled(service: AbstractAsyncContextManager[Any]) -> None:
    """Runs a service, then exits the process: with status 0 after a signal, and 1 after an error."""
    status = 1
    try:
        asyncio.run(_serve(service))
    except asyncio.CancelledError:
        status = 0
    except StartupError as error:
        logger.error("%s", error)
    except Exception:
        logger.exception("The service failed.")
    logging.shutdown()
    # A load may still be running in native code, where normal finalisation would abort or wait.
    os._exit(status)
