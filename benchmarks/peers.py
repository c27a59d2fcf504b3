"""What running another project's server takes."""

from __future__ import annotations

import subprocess
import time
from contextlib import suppress

from draftwire.address import Address
from draftwire_cli.evaluate.baseline import BaselineError, Server

_POLL_SECONDS = 0.2


def wait_until_healthy(process: subprocess.Popen[bytes], address: Address) -> bool:
    """Waits until a server answers at /health. Returns False if its process exits first."""
    while process.poll() is None:
        with suppress(BaselineError), Server(f"http://{address}").open("/health"):
            return True
        time.sleep(_POLL_SECONDS)
    return False
