"""Runs the prompts through every side in turn. What it has measured is usable at any moment."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire_cli.evaluate import divergence, measure
from draftwire_cli.evaluate.baseline import BaselineError
from draftwire_cli.evaluate.divergence import NEUTRAL_SAMPLING, Divergence
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.evaluate.records import Record
from draftwire_cli.evaluate.samples import Sample, sample_from
from draftwire_cli.evaluate.sides import BASELINE, PLAIN, Sides

# Two batches let the order of the sides rotate once, and keep a run short.
BATCHES_AT_A_LEVEL = 2
_WARM_UP = sample_from(Record(0, "Count from one to twenty in words."))
_SEED = 0

OnPiece = Callable[[object], None] | None


def _lacks_chat_template(failure: grpc.RpcError) -> bool:
    """Returns whether the warm-up chat was refused because the target has no chat template."""
    error = RequestError.from_rpc(failure)
    if isinstance(error, InvalidFieldError):
        return error.reason == Reason.NO_CHAT_TEMPLATE
    # An older service gives no reason, but little else can be invalid about so simple a chat.
    return failure.code() == grpc.StatusCode.INVALID_ARGUMENT


@dataclass
class Trial:
    """Times every side on each prompt alone, and then on batches of concurrent streams."""

    sides: Sides
    samples: Sequence[Sample]
    temperature: float
    max_tokens: int
    raw: bool
    # The filters and penalties that the flags turn on. A sample's own options take precedence.
    sampling: Mapping[str, float] = field(default_factory=dict)
    # Each prompt with its single-stream timings, by side.
    alone: list[tuple[Sample, dict[str, Timing]]] = field(default_factory=list)
    # Our sides' single-stream timings over HTTP, which is how a baseline is timed.
    alone_over_http: dict[str, list[Timing]] = field(default_factory=dict)
    # How far the baseline's counters of speculation rose during its single streams.
    baseline_counts: Counter[str] = field(default_factory=Counter)
    # The batches' timings, by the number of streams and then by side.
    at_once: dict[int, dict[str, list[Timing]]] = field(default_factory=dict)
    divergences: dict[str, list[Divergence]] = field(default_factory=dict)
    added_bytes: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        names = list(self.sides.clients)
        return [*names, BASELINE] if self.sides.baseline else names

    def steps(self, levels: Sequence[int]) -> int:
        """Returns how many times `run` will call `advance`."""
        return len(self.names) * (len(self.samples) + BATCHES_AT_A_LEVEL * len(levels))

    def run(self, levels: Sequence[int], advance: Callable[[str], None]) -> None:
        self._warm_up()
        for number, sample in enumerate(self.samples):
            self._run_alone(number, sample, advance)
        if self.alone:
            for level in levels:
                self._run_at_once(level, advance)

    def time_under_load(
        self, name: str, sample: Sample, salt: str, on_piece: OnPiece = None, **overrides: Any
    ) -> Timing:
        """Times one of many requests. Beside a baseline, our sides are called over HTTP as it is."""
        generate = self._over_http if name in self.sides.over_http else self._generate
        return generate(name, sample, on_piece, cache_salt=salt, **overrides)

    def _options(self, sample: Sample) -> dict[str, Any]:
        """Returns a request's options. A filter or penalty that the user did not set is off."""
        common = {"temperature": self.temperature, "max_tokens": self.max_tokens, "seed": _SEED}
        return {**NEUTRAL_SAMPLING, **common, **self.sampling, **sample.options}

    def _request(self, sample: Sample) -> GenerateRequest:
        if not self.raw:
            return sample.request
        request = sample.request
        return GenerateRequest(
            text=sample.text, structure=request.structure, prediction=request.prediction
        )

    def _generate(
        self, name: str, sample: Sample, on_piece: OnPiece = None, **overrides: Any
    ) -> Timing:
        """Times one side on one prompt: ours over gRPC, and the baseline over HTTP."""
        if name == BASELINE:
            return self._over_http(name, sample, on_piece, **overrides)
        return measure.generate(
            self.sides.clients[name],
            self._request(sample),
            on_response=on_piece,
            max_draft_tokens=0 if name == PLAIN else None,
            **self._options(sample) | overrides,
        )

    def _over_http(
        self, name: str, sample: Sample, on_piece: OnPiece = None, **overrides: Any
    ) -> Timing:
        server = self.sides.baseline if name == BASELINE else self.sides.over_http[name]
        assert server
        prompt = sample.raw_body if self.raw else sample.body
        window = {"max_draft_tokens": 0} if name == PLAIN else {}
        try:
            return server.generate(prompt | self._options(sample) | window | overrides, on_piece)
        except BaselineError as error:
            raise BaselineError(f"{name}, over HTTP: {error}", error.status) from error

    def _warm_up(self) -> None:
        try:
            self._generate(PLAIN, _WARM_UP, max_tokens=1)
        except grpc.RpcError as error:
            if not _lacks_chat_template(error):
                raise
            self.raw = True
            self.notes.append(
                "The target has no chat template, so each prompt was continued as text."
            )
        if self.raw and any(
            len(sample.body["messages"]) > 1 or "tools" in sample.body for sample in self.samples
        ):
            self.notes.append("Of a conversation, only the last message was used.")
        for name in self.names:
            self._generate(name, _WARM_UP, max_tokens=16, cache_salt=secrets.token_hex(8))
        for name in self.sides.over_http:
            self._over_http(name, _WARM_UP, max_tokens=2)
        if self.sides.baseline and not self.sides.baseline.takes_extensions:
            self.notes.append(
                "The baseline refused top_k, min_p, repetition_penalty and cache_salt, so its "
                "defaults apply, and it may have found a prompt cached."
            )
        if self.sides.baseline and not self.sides.over_http:
            self.notes.append(
                "The deployment was timed over gRPC, and the baseline over HTTP; see --http-url."
            )

    def _run_alone(self, number: int, sample: Sample, advance: Callable[[str], None]) -> None:
        """Times each side on one prompt."""
        timings = {}
        for name in measure.in_turn(self.names, number):
            advance(f"prompt {number + 1} of {len(self.samples)}: {name}")
            try:
                timings[name] = self._time_alone(name, sample)
                if name in self.sides.over_http:
                    timing = self._over_http(name, sample, cache_salt=secrets.token_hex(8))
                    self.alone_over_http.setdefault(name, []).append(timing)
            except BaselineError as error:
                self.notes.append(f"A request failed on line {sample.line}: {error}")
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                self.notes.append(f"Line {sample.line} was left out: {error.details()}")
                return
        self._compare_with_plain(sample, timings)
        self.added_bytes = self.sides.added_bytes()
        self.alone.append((sample, timings))

    def _time_alone(self, name: str, sample: Sample) -> Timing:
        """Times one request under a new salt, so that it does not find its prompt cached."""
        baseline = self.sides.baseline if name == BASELINE else None
        before = baseline.speculation_counts() if baseline else None
        timing = self._generate(name, sample, cache_salt=secrets.token_hex(8))
        if baseline and before is not None and (after := baseline.speculation_counts()):
            self.baseline_counts += after - before
        return timing

    def _compare_with_plain(self, sample: Sample, timings: Mapping[str, Timing]) -> None:
        generate_plainly = partial(self._generate, PLAIN, sample)
        for name in self.sides.clients:
            if timings[name].outputs != timings[PLAIN].outputs:
                options = self._options(sample)
                found = divergence.locate(
                    sample.line, timings[PLAIN], timings[name], options, generate_plainly
                )
                self.divergences.setdefault(name, []).append(found)

    def _run_at_once(self, level: int, advance: Callable[[str], None]) -> None:
        """Times each side on batches of `level` streams, after a short run that caches the prompts."""
        usable = [sample for sample, _ in self.alone]
        timings: dict[str, list[Timing]] = {}
        for number in range(BATCHES_AT_A_LEVEL):
            batch = [usable[(number * level + index) % len(usable)] for index in range(level)]
            # A new salt keeps a deployment's history lookup from guessing an earlier batch's replies.
            salt = secrets.token_hex(8)
            for name in measure.in_turn(self.names, number):
                advance(f"{level} streams at once: {name}")
                generate = partial(self.time_under_load, name, salt=salt)
                try:
                    measure.together(partial(generate, max_tokens=min(3, self.max_tokens)), batch)
                    timings.setdefault(name, []).append(measure.together(generate, batch))
                except (BaselineError, grpc.RpcError) as error:
                    if name == BASELINE:
                        self.notes.append(f"A request failed with {level} streams: {error}")
                        continue
                    if not is_refusal_for_load(error):
                        raise
                    cause = error.details() if isinstance(error, grpc.RpcError) else error
                    self.notes.append(f"{level} streams were not measured: {cause}")
                    return
        self.at_once[level] = timings


def is_refusal_for_load(error: BaselineError | grpc.RpcError) -> bool:
    if isinstance(error, BaselineError):
        return error.status in (429, 503)
    return error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
