"""llama.cpp's server as a side, timed from the client exactly as our own sides are."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.peers import wait_until_healthy
from benchmarks.timing import OUTPUT_TOKENS
from draftwire.address import Address
from draftwire_cli.evaluate.baseline import Server, events
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.pair import free_address

SPECULATIVE_SETTINGS = {
    "llama.cpp, window 3": ("--spec-draft-n-max", "3", "--spec-draft-p-min", "0"),
    "llama.cpp, window 7 cut at 0.4": ("--spec-draft-n-max", "7", "--spec-draft-p-min", "0.4"),
}


def _generate(server: Server, prompt: Sequence[int]) -> Timing:
    """Times a generation on llama.cpp's native route, which takes token ids and can skip its cache."""
    options = {"n_predict": OUTPUT_TOKENS, "temperature": 0, "cache_prompt": False, "stream": True}
    sent = time.perf_counter()
    with server.open("/completion", {"prompt": list(prompt), **options}) as lines:
        arrivals = list(events(lines))
    first, _ = arrivals[0]
    last, final = arrivals[-1]
    output = [token for _, event in arrivals for token in event["tokens"]]
    return Timing(len(prompt), [output], sent, first, last, final["tokens_predicted"] - 1)


@dataclass(frozen=True)
class LlamaCpp:
    """The paths of llama.cpp's server and of the two models as GGUF files."""

    server: Path
    target: Path
    draft: Path

    @contextmanager
    def side(self, speculation: Sequence[str] = ()) -> Iterator[Callable[[Sequence[int]], Timing]]:
        """Starts the server with these extra flags, and yields a function that times a prompt."""
        address = Address.parse(free_address())
        server = Server(f"http://{address}")
        command = [str(self.server), "-m", str(self.target), "-c", "4096", "-np", "1"]
        command += ["-t", str(len(os.sched_getaffinity(0)))]
        command += ["--host", address.host, "--port", str(address.port)]
        if speculation:
            command += ["-md", str(self.draft), "--spec-type", "draft-simple", *speculation]
        # The spin count is tuned for our services, so llama.cpp keeps its default.
        environment = dict(os.environ)
        environment.pop("GOMP_SPINCOUNT", None)
        silent = subprocess.DEVNULL
        with subprocess.Popen(command, stdout=silent, stderr=silent, env=environment) as process:
            try:
                if not wait_until_healthy(process, address):
                    raise RuntimeError(f"llama-server exited: {' '.join(command)}")
                yield partial(_generate, server)
            finally:
                process.terminate()
