"""Runs the prompts through every side in turn. What it has measured is usable at any moment."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from draftwire import GenerateRequest, Resume
from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire_cli.evaluate import measure
from draftwire_cli.evaluate.baseline import BaselineError
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.evaluate.records import Record
from draftwire_cli.evaluate.samples import Sample, sample_from
from draftwire_cli.evaluate.sides import BASELINE, PLAIN, Sides

# Two batches let the order of the sides rotate once, and keep a run short.
BATCHES_AT_A_LEVEL = 2
_WARM_UP = sample_from(Record(0, "Count from one to twenty in words."))
_SEED = 0
# A logit bias this large makes the target choose the token.
_FORCING_BIAS = 1e6
# Below this temperature the target is greedy, and adds no noise.
_GREEDY_TEMPERATURE = 1e-5
# This stands for the token after a reply's last.
_END = -1


@dataclass(frozen=True)
class Divergence:
    """The first position in a reply at which a side's token differs from plain decoding's."""

    line: int
    position: int
    plain_token: int
    token: int
    # The gap between the two tokens' scores, or None if one of them was not allowed there.
    margin: float | None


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
    # Each prompt with its single-stream timings, by side.
    alone: list[tuple[Sample, dict[str, Timing]]] = field(default_factory=list)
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

    def _request(self, sample: Sample) -> GenerateRequest:
        if not self.raw:
            return sample.request
        request = sample.request
        return GenerateRequest(
            text=sample.text, structure=request.structure, prediction=request.prediction
        )

    def _generate(self, name: str, sample: Sample, **overrides: Any) -> Timing:
        """Times one side on one prompt, with filters and penalties off whatever the model's defaults."""
        options: dict[str, Any] = {
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "seed": _SEED,
            "top_p": 1,
        }
        if name == BASELINE and self.sides.baseline:
            prompt = sample.raw_body if self.raw else sample.body
            return self.sides.baseline.generate(
                prompt | options | {"max_tokens": overrides.get("max_tokens", self.max_tokens)}
            )
        options |= {"top_k": 0, "min_p": 0, "repetition_penalty": 1, **overrides}
        window = 0 if name == PLAIN else None
        return measure.generate(
            self.sides.clients[name], self._request(sample), max_draft_tokens=window, **options
        )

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
            self._generate(name, _WARM_UP, max_tokens=16)
        if self.sides.baseline and not self.sides.baseline.is_neutral:
            self.notes.append(
                "The baseline refused top_k, min_p and repetition_penalty, so its defaults apply."
            )

    def _run_alone(self, number: int, sample: Sample, advance: Callable[[str], None]) -> None:
        """Times each side on one prompt. Each has a new salt, so that none finds the prompt cached."""
        timings = {}
        for name in measure.in_turn(self.names, number):
            advance(f"prompt {number + 1} of {len(self.samples)}: {name}")
            try:
                timings[name] = self._generate(name, sample, cache_salt=secrets.token_hex(8))
            except BaselineError as error:
                self.notes.append(f"The baseline failed on line {sample.line}: {error}")
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                self.notes.append(f"Line {sample.line} was left out: {error.details()}")
                return
        for name in self.sides.clients:
            if timings[name].outputs != timings[PLAIN].outputs:
                found = self._locate(sample, timings[PLAIN], timings[name])
                self.divergences.setdefault(name, []).append(found)
        self.added_bytes = self.sides.added_bytes()
        self.alone.append((sample, timings))

    def _locate(self, sample: Sample, plain: Timing, other: Timing) -> Divergence:
        """Finds two replies' first difference, and asks the target for both tokens' scores there."""
        truth = [*plain.outputs[0], _END]
        output = [*other.outputs[0], _END]
        position = 0
        while truth[position] == output[position]:
            position += 1
        tokens = truth[position], output[position]
        if _END in tokens:
            return Divergence(sample.line, position, *tokens, None)

        resume = Resume(output_token_ids=truth[:position])
        options: dict[str, Any] = {"resume": resume, "max_tokens": position + 1, "top_logprobs": 0}
        # A bias forces each token in turn, and logprobs come from the logits before the bias.
        forced = (
            self._generate(PLAIN, sample, logit_bias={token: _FORCING_BIAS}, **options)
            for token in tokens
        )
        first, second = (timing.responses[-1].logprobs[0] for timing in forced)
        if (first.token_id, second.token_id) != tokens:
            return Divergence(sample.line, position, *tokens, None)
        margin = first.logprob - second.logprob
        if self.temperature >= _GREEDY_TEMPERATURE:
            import torch

            from draftwire_accept.noise import gumbel

            noise = gumbel(
                _SEED, 0, plain.prompt_tokens + position, max(tokens) + 1, torch.device("cpu")
            )
            margin += self.temperature * float(noise[tokens[0]] - noise[tokens[1]])
        return Divergence(sample.line, position, *tokens, abs(margin))

    def _run_at_once(self, level: int, advance: Callable[[str], None]) -> None:
        """Times each side on batches of `level` streams, after a short run that caches the prompts."""
        usable = [sample for sample, _ in self.alone]
        timings: dict[str, list[Timing]] = {}
        for number in range(BATCHES_AT_A_LEVEL):
            batch = [usable[(number * level + index) % len(usable)] for index in range(level)]
            for name in measure.in_turn(self.names, number):
                advance(f"{level} streams at once: {name}")
                try:
                    measure.together(
                        partial(self._generate, name, max_tokens=min(3, self.max_tokens)), batch
                    )
                    timings.setdefault(name, []).append(
                        measure.together(partial(self._generate, name), batch)
                    )
                except BaselineError as error:
                    self.notes.append(f"The baseline failed with {level} streams: {error}")
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                        raise
                    self.notes.append(f"{level} streams were not measured: {error.details()}")
                    return
        self.at_once[level] = timings
