"""Times generations from the client's side, and compares sides that took turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from draftwire import Client, Reply
from draftwire.durations import to_seconds
from draftwire.v1.generation_pb2 import GenerationFinish

T = TypeVar("T")
Figures = dict[str, float | bool]

OUTPUT_TOKENS = 64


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


def generate(client: Client, prompt: Sequence[int], **options: Any) -> Timing:
    settings: dict[str, Any] = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, **options}
    responses, times, sent = [], [], time.perf_counter()
    for response in client.stream(prompt, **settings):
        responses.append(response)
        if response.token_ids:
            times.append((time.perf_counter(), len(response.token_ids)))
    reply = Reply.join(responses)
    later_tokens = sum(count for _, count in times[1:])
    return Timing(
        len(prompt),
        [reply.token_ids],
        sent,
        times[0][0],
        times[-1][0],
        later_tokens,
        [reply.finish],
    )


def generate_together(client: Client, prompts: Sequence[Sequence[int]], **options: Any) -> Timing:
    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(lambda prompt: generate(client, prompt, **options), prompts))
    return Timing(
        sum(run.prompt_tokens for run in runs),
        [run.outputs[0] for run in runs],
        min(run.sent for run in runs),
        min(run.first_token for run in runs),
        max(run.last_token for run in runs),
        sum(run.later_tokens for run in runs),
        [run.finishes[0] for run in runs],
    )


def interleave(
    sides: Mapping[str, Callable[[T], Timing]], items: Sequence[T]
) -> dict[str, list[Timing]]:
    """Each side runs each item before any runs the next, in an order that rotates."""
    names, timings = list(sides), {name: list[Timing]() for name in sides}
    for index, item in enumerate(items):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            timings[name].append(sides[name](item))
    return timings


def decode_rate(timings: Sequence[Timing]) -> float:
    return sum(t.later_tokens for t in timings) / sum(t.last_token - t.first_token for t in timings)


def prefill_rate(timings: Sequence[Timing]) -> float:
    return sum(t.prompt_tokens for t in timings) / sum(t.first_token - t.sent for t in timings)


def round_profile(name: str, timings: Sequence[Timing]) -> Figures:
    """The average round after the first token."""
    finishes = [finish for timing in timings for finish in timing.finishes]
    rounds = sum(finish.target_passes - 1 for finish in finishes)
    return {
        f"{name}: tokens a pass": sum(timing.later_tokens for timing in timings) / rounds,
        f"{name}: guesses a pass": sum(finish.drafted_tokens for finish in finishes) / rounds,
        f"{name}: ms in a pass": 1e3 * sum(to_seconds(f.verify_time) for f in finishes) / rounds,
        f"{name}: ms between passes": 1e3 * sum(to_seconds(f.wait_time) for f in finishes) / rounds,
    }


def against_plain(timings: Mapping[str, list[Timing]]) -> Figures:
    """Rates for every side. Our own sides are also checked against, and divided by, "plain"."""
    plain = timings["plain"]
    figures: Figures = {}
    for name, own in timings.items():
        figures[f"{name}: tokens/s"] = decode_rate(own)
        if own[0].finishes:
            figures |= round_profile(name, own)
        if own[0].finishes and own is not plain:
            figures[f"{name} / plain"] = decode_rate(own) / decode_rate(plain)
            figures[f"{name}: ids equal plain"] = [t.outputs for t in own] == [
                t.outputs for t in plain
            ]
    return figures
