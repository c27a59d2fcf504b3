"""Turns a trial's timings into figures. The JSON file is `Findings`, field for field."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from draftwire_cli.evaluate.divergence import Divergence
from draftwire_cli.evaluate.load import LoadPlan
from draftwire_cli.evaluate.load_trial import UnderLoad
from draftwire_cli.evaluate.logged import ApiCheck
from draftwire_cli.evaluate.measure import Timing, decode_rate, quantile, speed_up
from draftwire_cli.evaluate.sides import BASELINE, PLAIN
from draftwire_cli.evaluate.trial import Trial

# A smaller gain is too near the noise of this kind of measurement to pay for a second service.
WORTHWHILE = 1.1
# Acceptance is reported for this many depths of a window.
_POSITIONS = 8
# The largest gap between two tokens' scores that rounding can flip, by dtype. For bfloat16 it is two
# steps at the size of a large logit. A deployment's dtype is unknown, so it gets the widest.
_ROUNDING_MARGINS = {"float32": 1e-3, "": 0.25, "bfloat16": 0.25, "float16": 0.04}


@dataclass(frozen=True)
class Category:
    """One side's figures on the prompts of one category."""

    prompts: int
    speed_up: float | None
    acceptance: float | None
    tokens_per_pass: float | None


@dataclass
class SourceCounts:
    """How many of one source's guesses were verified, and how many of those were accepted."""

    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Side:
    """The figures and the verdict for one of the things that are compared."""

    name: str
    tokens_per_second: float
    # The rate that another server reports for itself.
    own_tokens_per_second: float | None
    # Beside a baseline, the rate through the OpenAI API.
    http_tokens_per_second: float | None
    # The median time to the first token.
    first_token_seconds: float
    token_seconds_median: float | None
    token_seconds_p99: float | None
    speed_up: float | None
    speed_up_interval: tuple[float, float] | None
    tokens_per_pass: float | None
    # The share of the verified guesses that were accepted.
    acceptance: float | None
    # For each depth, the share of the verified windows that were accepted so far.
    acceptance_by_position: list[float]
    # By what made the guess, such as "head" or "lookup". It is empty for an older deployment.
    sources: dict[str, SourceCounts]
    categories: dict[str, Category]
    added_memory_bytes: float | None
    # Tokens a second, by the number of concurrent streams.
    throughput: dict[int, float]
    # The fewest streams at which the gain is no longer worthwhile.
    gain_ends_at: int | None
    equal_replies: int
    replies: int
    divergences: list[Divergence]
    # Whether a reply differs from plain decoding by more than rounding explains.
    fault: bool
    under_load: UnderLoad | None = None
    pays: bool = False
    verdict: str = ""


@dataclass(frozen=True)
class Findings:
    """All that a trial found."""

    target: str
    runtime: str
    prompts: int
    temperature: float
    max_tokens: int
    # The filters and penalties that the flags turned on.
    sampling: dict[str, float]
    load: LoadPlan | None
    api_check: ApiCheck | None
    complete: bool
    sides: list[Side]
    refused: dict[str, str]
    recommended: str | None
    recommendation: str
    notes: list[str]

    def passes(self, names: Collection[str], min_speedup: float) -> bool:
        """Returns whether a named side meets --min-speedup. At 1 or less, it need not also pay."""
        return any(
            (side.pays or min_speedup <= 1) and (side.speed_up or 0) >= min_speedup
            for side in self.sides
            if side.name in names
        )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def paired_timings(
    trial: Trial, name: str, other: str, category: str | None = None
) -> list[tuple[Timing, Timing]]:
    """Returns two sides' single-stream timings for each prompt, of one category or of all."""
    return [
        (timings[name], timings[other])
        for sample, timings in trial.alone
        if name in timings and category in (None, sample.category)
    ]


def _category(pairs: Sequence[tuple[Timing, Timing]]) -> Category:
    timings = [timing for timing, _ in pairs]
    finishes = [finish for timing in timings for finish in timing.finishes]
    accepted_tokens = sum(finish.accepted_tokens for finish in finishes)
    drafted_tokens = sum(finish.drafted_tokens for finish in finishes)
    decoding_passes = sum(finish.target_passes - 1 for finish in finishes)
    return Category(
        prompts=len(pairs),
        speed_up=_ratio(decode_rate(timings), decode_rate([plain for _, plain in pairs])),
        acceptance=_ratio(accepted_tokens, drafted_tokens),
        tokens_per_pass=_ratio(sum(timing.later_tokens for timing in timings), decoding_passes),
    )


def _wording(timing: Timing) -> str:
    """Returns a reply's words in a form that does not depend on a server's markers and spacing."""
    parts = (
        response.reasoning
        + response.text
        + "".join(call.name + call.arguments for call in response.tool_calls)
        for response in timing.responses
    )
    return re.sub(r"</?think>|\s", "", "".join(parts))


def _acceptance_by_position(timings: Sequence[Timing]) -> list[float]:
    responses = [response for timing in timings for response in timing.responses]
    # A merged response does not say what each of its passes accepted.
    single_passes = [response for response in responses if response.passes <= 1]
    lengths = [response.accepted_tokens for response in single_passes if response.drafted_tokens]
    if not lengths:
        return []
    return [sum(length > depth for length in lengths) / len(lengths) for depth in range(_POSITIONS)]


def _sources(timings: Sequence[Timing]) -> dict[str, SourceCounts]:
    totals: dict[str, SourceCounts] = {}
    for finish in (finish for timing in timings for finish in timing.finishes):
        for usage in finish.sources:
            counts = totals.setdefault(usage.source, SourceCounts())
            counts.drafted_tokens += usage.drafted_tokens
            counts.accepted_tokens += usage.accepted_tokens
    return totals


def _gain_ends_at(
    throughput: Mapping[int, float], plain_throughput: Mapping[int, float]
) -> int | None:
    for streams, rate in throughput.items():
        if rate < WORTHWHILE * plain_throughput[streams]:
            return streams
    return None


def _tokens_per_pass(timings: Sequence[Timing], accepted_tokens: int) -> float | None:
    """Returns another server's tokens a pass. Each pass gives one token that was not a guess."""
    tokens = sum(timing.later_tokens for timing in timings)
    return _ratio(tokens, max(0, tokens - accepted_tokens))


def _is_fault(found: Divergence, dtype: str) -> bool:
    """Returns whether a difference is more than rounding explains, as far as its margin can tell."""
    if found.margin is None:
        return True
    if found.is_filtered and dtype != "float32":
        return False
    return found.margin > _ROUNDING_MARGINS[dtype]


def side_figures(trial: Trial, name: str) -> Side:
    """Returns a side's figures for one stream and for batches, with no verdict yet."""
    pairs = paired_timings(trial, name, PLAIN)
    timings = [timing for timing, _ in pairs]
    overall = _category(pairs)
    seconds = [wait for timing in timings for wait in timing.token_seconds]
    ratio, interval = speed_up(pairs) or (None, None)
    labels = sorted({sample.category for sample, by_side in trial.alone if name in by_side} - {""})

    throughput = {1: decode_rate(timings)}
    plain_throughput = {1: decode_rate([plain for _, plain in pairs])}
    for streams, by_side in trial.at_once.items():
        if name in by_side:
            throughput[streams] = decode_rate(by_side[name])
            plain_throughput[streams] = decode_rate(by_side[PLAIN])

    divergences = trial.divergences.get(name, [])
    differing = len(divergences)
    over_http = trial.alone_over_http.get(name, [])
    if name == BASELINE:
        differing = sum(_wording(timing) != _wording(plain) for timing, plain in pairs)
        over_http = timings if trial.alone_over_http else []
        counts = trial.baseline_counts
        overall = replace(
            overall,
            acceptance=_ratio(counts["accepted"], counts["drafted"]),
            tokens_per_pass=_tokens_per_pass(timings, counts["accepted"]) if counts else None,
        )

    return Side(
        name=name,
        tokens_per_second=decode_rate(timings),
        own_tokens_per_second=_ratio(
            sum(timing.later_tokens for timing in timings),
            sum(timing.reported_seconds or 0 for timing in timings),
        ),
        http_tokens_per_second=decode_rate(over_http) or None,
        first_token_seconds=quantile([timing.first_token - timing.sent for timing in timings], 0.5),
        token_seconds_median=quantile(seconds, 0.5) if seconds else None,
        token_seconds_p99=quantile(seconds, 0.99) if seconds else None,
        speed_up=ratio,
        speed_up_interval=None if name == PLAIN else interval,
        tokens_per_pass=overall.tokens_per_pass,
        acceptance=overall.acceptance,
        acceptance_by_position=_acceptance_by_position(timings),
        sources=_sources(timings),
        categories={
            label: _category(paired_timings(trial, name, PLAIN, label)) for label in labels
        },
        added_memory_bytes=trial.added_bytes.get(name),
        throughput=throughput,
        gain_ends_at=None if name == PLAIN else _gain_ends_at(throughput, plain_throughput),
        equal_replies=len(pairs) - differing,
        replies=len(pairs),
        divergences=divergences,
        fault=any(_is_fault(found, trial.sides.dtype) for found in divergences),
    )
