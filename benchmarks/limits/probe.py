"""A pair of services on a one-layer model, and the means to call and measure it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks import tiny
from benchmarks.cpu_time import with_children
from benchmarks.rig import memory_gib
from draftwire_cli.pair import Pair, Service, free_address
from draftwire_serving.config import DraftConfig, VerifierConfig

CONTEXT_LENGTH = 131_072
_MB_IN_GIB = 2**30 / 1e6

Findings = Iterator[tuple[str, bool]]
"""Each line of a check's figures, and whether they are within their bounds."""


@dataclass(frozen=True)
class Cost:
    outcome: object
    seconds: float
    draft_mb: float  # how far the peak rose above the size at the start
    verifier_mb: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.2f} s  draft {self.draft_mb:+4.0f} MB  "
            f"verifier {self.verifier_mb:+4.0f} MB  {self.outcome}"
        )


def memory_mb(service: Service, kind: str = "VmRSS") -> float:
    return memory_gib(service, kind) * _MB_IN_GIB


def body_of(**fields: Any) -> bytes:
    fields = {"max_tokens": 1, **fields}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Probe:
    pair: Pair
    http_address: str

    def connection(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self.http_address))

    def status_of(self, route: str, body: bytes | None = None) -> int:
        with self.connection() as connection:
            connection.request("POST" if body else "GET", route, body)
            response = connection.getresponse()
            response.read()
            return response.status

    def complete(self, body: bytes) -> int:
        is_chat = b'"messages"' in body[:100]
        return self.status_of("/v1/chat/completions" if is_chat else "/v1/completions", body)

    def cost_of(self, action: Callable[[], object]) -> Cost:
        services = (self.pair.draft, self.pair.verifier)
        for service in services:
            for process in with_children(service.process.pid):
                # This resets the process's peak size.
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        before = list(map(memory_mb, services))
        began = time.monotonic()
        outcome = action()
        seconds = time.monotonic() - began
        peaks = [memory_mb(service, "VmHWM") for service in services]
        return Cost(outcome, seconds, peaks[0] - before[0], peaks[1] - before[1])


@contextmanager
def probing(tokenizer: Any, cache_mib: int, with_draft_model: bool = False) -> Iterator[Probe]:
    with tiny.one_layer_model(tokenizer, CONTEXT_LENGTH) as model:
        verifier = VerifierConfig(
            target_model=model,
            listen=free_address(),
            device="cpu",
            threads=1,
            cache_size=cache_mib << 20,
            grace_period=0,
        )
        drafting: dict[str, Any] = {
            "draft_model": model,
            "draft_device": "cpu",
            "draft_threads": 1,
            "draft_cache_size": cache_mib << 20,
        }
        http_address = free_address()
        draft = DraftConfig(
            listen=free_address(),
            verifier_address=verifier.listen,
            http=http_address,
            grace_period=0,
            **(drafting if with_draft_model else {}),
        )
        with Pair(verifier, draft, log_level="error") as pair:
            pair.wait_ready()
            yield Probe(pair, http_address)
