"""Measures a device's limits, and a running pair against them."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

import psutil
import torch

from benchmarks import steady_state
from benchmarks.cpu_time import with_children
from benchmarks.gpu_pair.checkpoints import FIRST_ORDINARY_ID, Language, Shape
from draftwire import AsyncClient, build_request
from draftwire_cli.pair import Pair
from draftwire_engine import devices, diagnostics

Row = dict[str, Any]
_REPEATS = 3
_LIMIT_REPEATS = 9
# On a GPU, the memory that is read is far larger than any cache, and the product fills every unit.
_GPU_SIZES = (1 << 30, 8192)
_CPU_SIZES = (1 << 24, 256)


@dataclass(frozen=True)
class Limits:
    """The most that a device can do, as a plain sum and a large matrix product find it."""

    bytes_per_second: float
    operations_per_second: float

    @classmethod
    def of(cls, device: torch.device) -> Limits:
        is_gpu = devices.is_gpu(device)
        values, side = _GPU_SIZES if is_gpu else _CPU_SIZES
        memory = torch.ones(values, device=device)
        square = torch.randn(side, side, device=device, dtype=torch.bfloat16 if is_gpu else None)
        jobs: diagnostics.Jobs = {"sum": memory.sum, "product": lambda: square @ square.T}
        seconds = diagnostics.median_seconds(jobs, device, _LIMIT_REPEATS)
        return cls(memory.nbytes / seconds["sum"], 2 * side**3 / seconds["product"])


class Workload:
    """Sends random prompts, none of which is in a prefix cache."""

    def __init__(self, pair: Pair, language: Language, target: Shape, limits: Limits) -> None:
        self._pair = pair
        self._language = language
        self._target = target
        self._limits = limits
        self._random = random.Random(0)

    def prefill(self, streams: int, prompt_tokens: int) -> Row:
        """Times `streams` prompts that come at once, until the last has its first token."""
        seconds = median(
            asyncio.run(self._first_tokens(self._prompts(streams, prompt_tokens)))
            for _ in range(_REPEATS)
        )
        operations = streams * self._target.prefill_operations(prompt_tokens)
        return {
            "streams": streams,
            "prompt_tokens": prompt_tokens,
            "seconds": seconds,
            "tokens_per_second": streams * prompt_tokens / seconds,
            "share_of_compute_bound": operations / self._limits.operations_per_second / seconds,
        }

    def decode(self, streams: int, prompt_tokens: int, seconds: float) -> Row:
        """Measures plain and speculative decoding, once all `streams` have had their prefill."""
        plain, plain_is_right = self._steady(streams, prompt_tokens, seconds, max_draft_tokens=0)
        speculative, is_right = self._steady(streams, prompt_tokens, seconds, max_draft_tokens=None)
        # The bound is for the cache as it was in the middle of the measurement.
        output_tokens = mean(map(len, plain.outputs))
        cached_tokens = streams * (prompt_tokens + output_tokens)
        cached_tokens -= plain.tokens_per_second * seconds / 2
        bound = streams * self._limits.bytes_per_second / self._target.pass_bytes(cached_tokens)
        return {
            "streams": streams,
            "plain_tokens_per_second": plain.tokens_per_second,
            "share_of_bandwidth_bound": plain.tokens_per_second / bound,
            "speculative_tokens_per_second": speculative.tokens_per_second,
            "speedup": speculative.tokens_per_second / plain.tokens_per_second,
            "tokens_per_pass": 1 / (1 - speculative.accepted_share),
            "replies_are_right": plain_is_right and is_right,
            "cpu_shares": {"plain": plain.cpu_shares, "speculative": speculative.cpu_shares},
        }

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        ordinary = range(FIRST_ORDINARY_ID, self._target.vocab_size)
        return [self._random.choices(ordinary, k=length) for _ in range(count)]

    async def _first_tokens(self, prompts: list[list[int]]) -> float:
        async with AsyncClient(self._pair.draft.address) as client:
            # This opens the connection, and waits for the last run's streams to be cancelled.
            await client.generate(prompts[0][:1], max_tokens=1)
            started = time.perf_counter()
            await asyncio.gather(
                *(client.generate(prompt, max_tokens=1, max_draft_tokens=0) for prompt in prompts)
            )
            return time.perf_counter() - started

    def _steady(
        self, streams: int, prompt_tokens: int, seconds: float, max_draft_tokens: int | None
    ) -> tuple[steady_state.SteadyState, bool]:
        """Returns a run's rates, and whether every reply was the target's."""
        prompts = self._prompts(streams, prompt_tokens)
        requests = [
            build_request(prompt, temperature=0, max_draft_tokens=max_draft_tokens)
            for prompt in prompts
        ]
        verifier, *engine = with_children(self._pair.verifier.process.pid)
        processes = {
            "engine": engine,
            "verifier's API": [verifier],
            "draft service": with_children(self._pair.draft.process.pid),
            "client": [psutil.Process()],
        }
        address = self._pair.draft.address
        run = asyncio.run(steady_state.measure(address, requests, seconds, processes))
        return run, all(map(self._language.is_reply, prompts, run.outputs))
