"""Times generations from the client's side. The project's benchmarks use it too."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from draftwire import Client, GenerateResponse, Prompt, Reply
from draftwire.v1.generation_pb2 import GenerationFinish

T = TypeVar("T")

OUTPUT_TOKENS = 64
_RESAMPLES = 2000
FEWEST_FOR_AN_INTERVAL = 3


@dataclass(frozen=True)
class Timing:
    """One generation, or several that ran at once."""

    prompt_tokens: int
    outputs: list[list[int]]
    sent: float
    first_token: float
    last_token: float
    later_tokens: int  # those after each stream's first
    finishes: list[GenerationFinish] = field(default_factory=list)
    # Only of a single generation:
    token_seconds: list[float] = field(default_factory=list)
    responses: list[GenerateResponse] = field(default_factory=list)
    own_seconds: float | None = None  # another server's own account of its decoding


def token_seconds(arrivals: Iterable[tuple[float, int]]) -> list[float]:
    """Tokens that arrive together share the wait for them."""
    waits = ((at - before, count) for (before, _), (at, count) in pairwise(arrivals))
    return [wait / count for wait, count in waits for _ in range(count)]


def generate(client: Client, prompt: Prompt, **options: Any) -> Timing:
    settings: dict[str, Any] = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, **options}
    responses, arrivals, sent = [], [], time.perf_counter()
    for response in client.stream(prompt, **settings):
        responses.append(response)
        if response.token_ids:
            arrivals.append((time.perf_counter(), len(response.token_ids)))
    reply, seconds = Reply.join(responses), token_seconds(arrivals)
    span = arrivals[0][0], arrivals[-1][0]
    return Timing(
        reply.finish.prompt_tokens,
        [reply.token_ids],
        sent,
        *span,
        len(seconds),
        [reply.finish],
        seconds,
        responses,
    )


def together(side: Callable[[T], Timing], items: Sequence[T]) -> Timing:
    with ThreadPool(len(items)) as pool:  # unlike an executor's, its threads do not hold up Ctrl-C
        runs = pool.map(side, items, chunksize=1)
    return Timing(
        sum(run.prompt_tokens for run in runs),
        [output for run in runs for output in run.outputs],
        min(run.sent for run in runs),
        min(run.first_token for run in runs),
        max(run.last_token for run in runs),
        sum(run.later_tokens for run in runs),
        [finish for run in runs for finish in run.finishes],
    )


def generate_together(client: Client, prompts: Sequence[Prompt], **options: Any) -> Timing:
    return together(partial(generate, client, **options), prompts)


def in_turn(names: Iterable[str], round_number: int) -> list[str]:
    """The order rotates, so that no side always follows the same one."""
    order = list(names)
    shift = round_number % len(order)
    return order[shift:] + order[:shift]


def interleave(
    sides: Mapping[str, Callable[[T], Timing]], items: Sequence[T]
) -> dict[str, list[Timing]]:
    """Each side runs each item before any runs the next."""
    timings = {name: list[Timing]() for name in sides}
    for number, item in enumerate(items):
        for name in in_turn(sides, number):
            timings[name].append(sides[name](item))
    return timings


def decode_rate(timings: Sequence[Timing]) -> float:
    """From the first token on. 0 if no reply had a second."""
    seconds = sum(t.last_token - t.first_token for t in timings)
    return sum(t.later_tokens for t in timings) / seconds if seconds else 0.0


def prefill_rate(timings: Sequence[Timing]) -> float:
    return sum(t.prompt_tokens for t in timings) / sum(t.first_token - t.sent for t in timings)


def quantile(values: Sequence[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]


def speed_up(
    pairs: Sequence[tuple[Timing, Timing]],
) -> tuple[float, tuple[float, float] | None] | None:
    """Of each pair's first over its second, with a 95% interval from resampling whole pairs."""

    def ratio(chosen: Sequence[tuple[Timing, Timing]]) -> float:
        ours, theirs = zip(*chosen, strict=True)
        return decode_rate(ours) / decode_rate(theirs)

    if not (pairs := [pair for pair in pairs if all(decode_rate([own]) for own in pair)]):
        return None
    if len(pairs) < FEWEST_FOR_AN_INTERVAL:
        return ratio(pairs), None
    rng = random.Random(0)
    ratios = [ratio(rng.choices(pairs, k=len(pairs))) for _ in range(_RESAMPLES)]
    return ratio(pairs), (quantile(ratios, 0.025), quantile(ratios, 0.975))
