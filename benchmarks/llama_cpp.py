"""llama.cpp's server as a side, timed from the client exactly as our own sides are."""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.measure import OUTPUT_TOKENS, Timing
from draftwire_cli.pair import free_address

SPECULATIVE_SETTINGS = {
    "llama.cpp, window 3": ("--spec-draft-n-max", "3", "--spec-draft-p-min", "0"),
    "llama.cpp, window 7 cut at 0.4": ("--spec-draft-n-max", "7", "--spec-draft-p-min", "0.4"),
}


def _is_ready(address: str) -> bool:
    try:
        with closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False


def _generate(address: str, prompt: Sequence[int]) -> Timing:
    options = {"n_predict": OUTPUT_TOKENS, "temperature": 0, "cache_prompt": False, "stream": True}
    events, sent = [], time.perf_counter()
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/completion", json.dumps({"prompt": list(prompt), **options}))
        for line in connection.getresponse():
            if line.startswith(b"data:"):
                events.append((time.perf_counter(), json.loads(line[5:])))
    (first, _), (last, final) = events[0], events[-1]
    output = [token for _, event in events for token in event["tokens"]]
    return Timing(len(prompt), [output], sent, first, last, final["tokens_predicted"] - 1)


@dataclass(frozen=True)
class LlamaCpp:
    server: Path
    target: Path
    draft: Path

    @contextmanager
    def side(self, speculation: Sequence[str] = ()) -> Iterator[Callable[[Sequence[int]], Timing]]:
        address = free_address()
        host, port = address.split(":")
        command = [str(self.server), "-m", str(self.target), "-c", "4096", "-np", "1"]
        command += ["-t", str(len(os.sched_getaffinity(0))), "--host", host, "--port", port]
        if speculation:
            command += ["-md", str(self.draft), "--spec-type", "draft-simple", *speculation]
        environment = {
            k: v for k, v in os.environ.items() if k != "GOMP_SPINCOUNT"
        }  # ours, not its
        silent = subprocess.DEVNULL
        with subprocess.Popen(command, stdout=silent, stderr=silent, env=environment) as process:
            try:
                while not _is_ready(address):
                    if process.poll() is not None:
                        raise RuntimeError(f"llama-server exited: {' '.join(command)}")
                    time.sleep(0.2)
                yield partial(_generate, address)
            finally:
                process.terminate()
