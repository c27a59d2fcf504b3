"""Many streamed HTTP completions from a one-layer model, on Draftwire and on vLLM."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h11
import psutil

from benchmarks import tiny
from benchmarks.cpu_time import cpu_seconds, with_children
from benchmarks.figures import Figures
from benchmarks.peers import wait_until_healthy
from draftwire.address import Address
from draftwire_cli.evaluate.measure import in_turn
from draftwire_cli.pair import Pair, free_address
from draftwire_serving.config import DraftConfig, VerifierConfig

STREAMS = 256
OUTPUT_TOKENS = 200
_MODEL_NAME = "one-layer"
_WARM_UP_TOKENS = 8
_RUN_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class HttpServer:
    """An OpenAI-compatible server, and the processes that it consists of."""

    address: Address
    processes: Sequence[psutil.Process]


@dataclass(frozen=True)
class HttpRun:
    """One batch of concurrent completions, from the first request to the last byte."""

    texts: list[str]
    tokens: int
    events: int
    seconds: float
    server_cpu_seconds: float
    client_cpu_seconds: float


class _Exchange(asyncio.Protocol):
    """One request on a connection of its own. Its reply is parsed only after the timing has ended."""

    def __init__(self, address: Address, body: dict[str, Any]) -> None:
        self.closed = asyncio.Event()
        self._received = bytearray()
        self._http = h11.Connection(h11.CLIENT)
        content = json.dumps(body).encode()
        headers = [
            ("Host", str(address)),
            ("Connection", "close"),
            ("Content-Type", "application/json"),
            ("Content-Length", str(len(content))),
        ]
        head = h11.Request(method="POST", target="/v1/completions", headers=headers)
        self._request = self._http.send(head) + self._http.send(h11.Data(content))

    def connection_made(self, transport: Any) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._received += data

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()

    def events(self) -> list[dict[str, Any]]:
        """Returns the reply's server-sent events. Raises if it is refused or incomplete."""
        self._http.receive_data(bytes(self._received))
        self._http.receive_data(b"")
        response = self._http.next_event()
        body = bytearray()
        while isinstance(part := self._http.next_event(), h11.Data):
            body += part.data
        is_ok = isinstance(response, h11.Response) and response.status_code == 200
        if not (is_ok and body.rstrip().endswith(b"[DONE]")):
            raise RuntimeError(f"a completion failed: {body[-500:].decode()}")
        lines = (line for line in body.splitlines() if line.startswith(b"data: {"))
        return [json.loads(line.removeprefix(b"data: ")) for line in lines]


async def complete_together(
    server: HttpServer, model: str, prompts: Sequence[Sequence[int]], max_tokens: int
) -> HttpRun:
    """Streams a greedy completion of each prompt, all at once."""
    options = {
        "model": model,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    exchanges = [_Exchange(server.address, {"prompt": prompt, **options}) for prompt in prompts]

    async def run(exchange: _Exchange) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: exchange, server.address.host, server.address.port)
        await exchange.closed.wait()

    server_before = cpu_seconds(server.processes)
    client_before = time.process_time()
    started = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*map(run, exchanges)), _RUN_TIMEOUT_SECONDS)
    seconds = time.perf_counter() - started
    client_cpu_seconds = time.process_time() - client_before
    server_cpu_seconds = cpu_seconds(server.processes) - server_before

    replies = [exchange.events() for exchange in exchanges]
    return HttpRun(
        texts=[
            "".join(choice["text"] for event in events for choice in event["choices"])
            for events in replies
        ],
        tokens=sum(events[-1]["usage"]["completion_tokens"] for events in replies),
        events=sum(map(len, replies)),
        seconds=seconds,
        server_cpu_seconds=server_cpu_seconds,
        client_cpu_seconds=client_cpu_seconds,
    )


@contextmanager
def _draftwire(model: str) -> Iterator[HttpServer]:
    verifier = VerifierConfig(
        target_model=model, listen=free_address(), device="cpu", threads=1, max_running=STREAMS
    )
    http = free_address()
    draft = DraftConfig(
        listen=free_address(),
        verifier_address=verifier.listen,
        http=http,
        served_model_name=_MODEL_NAME,
        lookup=False,
    )
    with Pair(verifier, draft, log_level="warning") as pair:
        pair.wait_ready()
        pids = (pair.verifier.process.pid, pair.draft.process.pid)
        yield HttpServer(Address.parse(http), [p for pid in pids for p in with_children(pid)])


@contextmanager
def _vllm(program: Path, model: str) -> Iterator[HttpServer]:
    """Runs vLLM's CPU build. `program` is the `vllm` command, in an environment of its own."""
    address = Address.parse(free_address())
    command = [str(program), "serve", model, "--served-model-name", _MODEL_NAME]
    command += ["--host", address.host, "--port", str(address.port), "--enforce-eager"]
    command += ["--dtype", "float32", "--max-num-seqs", str(STREAMS)]
    command += ["--disable-uvicorn-access-log"]
    environment = os.environ | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": address.host,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": str(min(os.sched_getaffinity(0))),
    }
    # These two are set for our own services.
    environment.pop("GOMP_SPINCOUNT", None)
    environment.pop("PYTHONPATH", None)
    # vLLM asks for Intel's OpenMP, which it installs beside itself.
    if (openmp := program.absolute().parents[1] / "lib" / "libiomp5.so").exists():
        environment["LD_PRELOAD"] = str(openmp)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            if not wait_until_healthy(process, address):
                log.seek(0)
                raise RuntimeError(f"vLLM exited:\n{log.read()}")
            yield HttpServer(address, with_children(process.pid))
        finally:
            process.terminate()


def compare(vllm: Path | None, repeats: int) -> Figures:
    """Measures Draftwire, and vLLM if it is given, in turns. Each has one thread for its model."""
    with ExitStack() as stack:
        model = stack.enter_context(tiny.one_layer_model())
        servers = {"Draftwire": stack.enter_context(_draftwire(model))}
        if vllm:
            servers["vLLM"] = stack.enter_context(_vllm(vllm, model))

        def run(name: str, seed: int, max_tokens: int) -> HttpRun:
            prompts = tiny.random_prompts(STREAMS, seed)
            return asyncio.run(complete_together(servers[name], _MODEL_NAME, prompts, max_tokens))

        for name in servers:
            run(name, 0, _WARM_UP_TOKENS)
        runs: dict[str, list[HttpRun]] = {name: [] for name in servers}
        for repeat in range(repeats):
            for name in in_turn(servers, repeat):
                runs[name].append(run(name, 1 + repeat, OUTPUT_TOKENS))

    figures: Figures = {}
    for name, side in runs.items():
        figures |= {f"{name}: {key}": value for key, value in _figures(side).items()}
    if vllm:
        figures["Draftwire / vLLM"] = figures["Draftwire: tokens/s"] / figures["vLLM: tokens/s"]
        ours, theirs = ([text for run in side for text in run.texts] for side in runs.values())
        # The two round differently, so a near tie may part them.
        figures["share of texts equal to vLLM's"] = sum(map(str.__eq__, ours, theirs)) / len(ours)
    return figures


def _figures(runs: Sequence[HttpRun]) -> Figures:
    tokens = sum(run.tokens for run in runs)
    return {
        "tokens/s": tokens / sum(run.seconds for run in runs),
        "tokens an event": tokens / sum(run.events for run in runs),
        "server's CPU, µs a token": 1e6 * sum(run.server_cpu_seconds for run in runs) / tokens,
        "client's CPU, µs a token": 1e6 * sum(run.client_cpu_seconds for run in runs) / tokens,
        "every token came": tokens == len(runs) * STREAMS * OUTPUT_TOKENS,
    }
