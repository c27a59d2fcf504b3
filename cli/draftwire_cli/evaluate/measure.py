"""Times generations from the client's side, and compares their rates."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from draftwire import Client, GenerateResponse, Prompt, Reply
from draftwire.v1.generation_pb2 import GenerationFinish

T = TypeVar("T")

# The bootstrap draws this many samples, which leaves 50 in each tail of a 95% interval.
_RESAMPLES = 2000
FEWEST_FOR_AN_INTERVAL = 3
_SIGNAL_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Timing:
    """The times of one generation, or of several that ran at once, by `time.perf_counter`."""

    prompt_tokens: int
    outputs: list[list[int]]
    sent: float
    first_token: float
    last_token: float
    # The tokens that came after each stream's first response.
    later_tokens: int
    finishes: list[GenerationFinish] = field(default_factory=list)
    # The remaining fields are set only for a single generation.
    token_seconds: list[float] = field(default_factory=list)
    responses: list[GenerateResponse] = field(default_factory=list)
    # The decoding time that another server reports for itself.
    reported_seconds: float | None = None


def token_seconds(arrivals: Iterable[tuple[float, int]]) -> list[float]:
    """Returns the wait for each token after the first arrival. Tokens that come together share it."""
    seconds = []
    for (previous, _), (arrival, count) in pairwise(arrivals):
        seconds += [(arrival - previous) / count] * count
    return seconds


def generate(
    client: Client,
    prompt: Prompt,
    on_response: Callable[[GenerateResponse], None] | None = None,
    **options: Any,
) -> Timing:
    """Streams one generation and times it. `on_response` sees each response as it arrives."""
    responses = []
    arrivals = []
    sent = time.perf_counter()
    for response in client.stream(prompt, **options):
        responses.append(response)
        if response.token_ids:
            arrivals.append((time.perf_counter(), len(response.token_ids)))
        if on_response:
            on_response(response)
    reply = Reply.join(responses)
    seconds = token_seconds(arrivals)
    return Timing(
        prompt_tokens=reply.finish.prompt_tokens,
        outputs=[reply.token_ids],
        sent=sent,
        first_token=arrivals[0][0],
        last_token=arrivals[-1][0],
        later_tokens=len(seconds),
        finishes=[reply.finish],
        token_seconds=seconds,
        responses=responses,
    )


def together(side: Callable[[T], Timing], items: Sequence[T]) -> Timing:
    """Runs `side` on all the items at once, and returns one timing for the batch."""
    # Unlike an executor's threads, this pool's do not hold up Ctrl-C.
    with ThreadPool(len(items)) as pool:
        batch = pool.map_async(side, items, chunksize=1)
        # A signal that the kernel gives to another thread does not end a wait with no timeout.
        while not batch.ready():
            batch.wait(_SIGNAL_POLL_SECONDS)
        runs = batch.get()
    return Timing(
        prompt_tokens=sum(run.prompt_tokens for run in runs),
        outputs=[output for run in runs for output in run.outputs],
        sent=min(run.sent for run in runs),
        first_token=min(run.first_token for run in runs),
        last_token=max(run.last_token for run in runs),
        later_tokens=sum(run.later_tokens for run in runs),
        finishes=[finish for run in runs for finish in run.finishes],
    )


def in_turn(names: Iterable[str], round_number: int) -> list[str]:
    """Returns the sides' order for a round. It rotates, so that no side is always first."""
    order = list(names)
    shift = round_number % len(order)
    return order[shift:] + order[:shift]


def decode_rate(timings: Sequence[Timing]) -> float:
    """Returns tokens a second from the first token on, or 0 if no reply had a second token."""
    seconds = sum(timing.last_token - timing.first_token for timing in timings)
    return sum(timing.later_tokens for timing in timings) / seconds if seconds else 0.0


def quantile(values: Sequence[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]


def speed_up(
    pairs: Sequence[tuple[Timing, Timing]],
) -> tuple[float, tuple[float, float] | None] | None:
    """Returns the decode rate of the pairs' first members over that of their second, and its interval.

    The 95% interval comes from resampling whole pairs, and is None if there are too few. Pairs in
    which a member has no rate are left out, and if none remains the result is None.
    """

    def ratio(chosen: Sequence[tuple[Timing, Timing]]) -> float:
        firsts, seconds = zip(*chosen, strict=True)
        return decode_rate(firsts) / decode_rate(seconds)

    pairs = [pair for pair in pairs if all(decode_rate([timing]) for timing in pair)]
    if not pairs:
        return None
    if len(pairs) < FEWEST_FOR_AN_INTERVAL:
        return ratio(pairs), None
    rng = random.Random(0)
    ratios = [ratio(rng.choices(pairs, k=len(pairs))) for _ in range(_RESAMPLES)]
    return ratio(pairs), (quantile(ratios, 0.025), quantile(ratios, 0.975))
