"""How the benchmarks time a side, on top of `draftwire evaluate`'s measurements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from draftwire import Client, Prompt
from draftwire_cli.evaluate import measure
from draftwire_cli.evaluate.measure import Timing

T = TypeVar("T")

OUTPUT_TOKENS = 64


def generate(client: Client, prompt: Prompt, **options: Any) -> Timing:
    """Times one generation. Unless `options` say otherwise, it is greedy and has `OUTPUT_TOKENS`."""
    settings: dict[str, Any] = {"temperature": 0, "max_tokens": OUTPUT_TOKENS, **options}
    return measure.generate(client, prompt, **settings)


def generate_together(client: Client, prompts: Sequence[Prompt], **options: Any) -> Timing:
    """Times a batch of concurrent generations."""
    return measure.together(partial(generate, client, **options), prompts)


def interleave(
    sides: Mapping[str, Callable[[T], Timing]], items: Sequence[T]
) -> dict[str, list[Timing]]:
    """Runs every side on an item before the next item, so that the machine's drift hits all alike."""
    timings = {name: list[Timing]() for name in sides}
    for number, item in enumerate(items):
        for name in measure.in_turn(sides, number):
            timings[name].append(sides[name](item))
    return timings


def prefill_rate(timings: Sequence[Timing]) -> float:
    """Returns prompt tokens a second, up to the first output token."""
    seconds = sum(timing.first_token - timing.sent for timing in timings)
    return sum(timing.prompt_tokens for timing in timings) / seconds
