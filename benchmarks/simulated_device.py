"""Runs a Draftwire service with a timed stand-in for an accelerator's forward pass.

usage: simulated_device.py PASS_MS ROW_MS target|draft DRAFTWIRE_ARGUMENTS...

A pass takes PASS_MS plus ROW_MS for each row, and the wait for it uses no core. Its logits are looked
up by token and position. Much as on the default pair, the draft's first guess is right 77% of the time
and one of its first two 86%, and its probabilities are calibrated. Everything else is the real code:
the scheduler, acceptance, the drafter, gRPC and text. Give it any tiny checkpoint.

A target's --draft-head must be a tiny EAGLE-3 head. Its steps are timed too, and it guesses as the
draft does, or at random if SIMULATED_USELESS_HEAD is set. SIMULATED_REPEATED_SHARE is the share of the
text that repeats itself, which the lookup can guess. It is 0 by default.
"""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from draftwire_cli.main import main
from draftwire_engine.batch import Batch
from draftwire_engine.heads.runners import StepRunner
from draftwire_engine.runner import ForwardOutput, PendingPass, Runner

# A row's token and position are hashed to one of this many states, which is a prime.
STATES = 65521
_TOKEN_FACTOR = 7919
_POSITION_FACTOR = 104729
# The lowest ids are special, such as the end of the text, and are never chosen.
_SPECIAL_TOKENS = 3
# Each stretch of this many positions begins with its repeated share. There a token alone decides the
# next, so the text soon runs in a circle.
_STRETCH = 96
# An EAGLE-3 head reads about a twentieth of the weights that its target does.
_HEAD_SHARE = 0.06


def logits_by_state(vocab_size: int, is_draft: bool) -> torch.Tensor:
    """Returns [STATES, vocab_size]. The target's token is drawn from the draft's probabilities."""
    torch.manual_seed(1)
    choices = torch.rand(STATES, vocab_size - _SPECIAL_TOKENS).topk(3).indices + _SPECIAL_TOKENS
    first = torch.distributions.Beta(1.5, 0.5).sample((STATES,)).clamp(0.05, 0.999)
    second = (1 - first) * 0.45
    first, second = torch.maximum(first, second), torch.minimum(first, second)
    draw = torch.rand(STATES)
    if is_draft:
        probabilities = ((1 - first - second) / (vocab_size - 2))[:, None].repeat(1, vocab_size)
        return probabilities.scatter(1, choices[:, :2], torch.stack([first, second], 1)).log()
    truth = (draw > first).long() + (draw > first + second).long()
    return torch.zeros(STATES, vocab_size).scatter(1, choices.gather(1, truth[:, None]), 20.0)


class SimulatedDevice:
    """Runs one pass at a time. A pass that is launched early starts when the one before it ends."""

    def __init__(
        self,
        pass_seconds: float,
        row_seconds: float,
        logits: torch.Tensor,
        repeated_share: float = 0.0,
    ) -> None:
        self._repeated = round(repeated_share * _STRETCH)
        self._pass_seconds = pass_seconds
        self._row_seconds = row_seconds
        self._logits = logits.numpy()
        self._busy_until = 0.0

    def launch(self, batch: Batch) -> PendingPass:
        started = max(time.perf_counter(), self._busy_until)
        done = started + self._pass_seconds + self._row_seconds * len(batch.token_ids)
        self._busy_until = done
        token_ids = batch.token_ids[batch.logits_indices].astype(np.int64)
        positions = batch.positions[batch.logits_indices].astype(np.int64)
        if self._repeated:
            positions *= positions % _STRETCH >= self._repeated
        states = (token_ids * _TOKEN_FACTOR + positions * _POSITION_FACTOR) % STATES
        output = ForwardOutput(torch.from_numpy(self._logits[states]))

        def result() -> ForwardOutput:
            time.sleep(max(0.0, done - time.perf_counter()))
            return output

        return PendingPass(result, is_done=lambda: time.perf_counter() >= done)


def install(
    pass_seconds: float, row_seconds: float, is_draft: bool, repeated_share: float = 0.0
) -> None:
    """Gives a simulated device to every `Runner` that this process, or a fork of it, makes.

    Its table is built with the runner: after the verifier has forked, and before any pass is timed.
    """
    initialise = Runner.__init__

    def initialise_simulated(runner: Any, *arguments: Any, **options: Any) -> None:
        initialise(runner, *arguments, **options)
        logits = logits_by_state(runner.model.vocab_size, is_draft)
        device = SimulatedDevice(pass_seconds, row_seconds, logits, repeated_share)

        def launch(batch: Batch) -> PendingPass:
            # Pending cache moves are part of the pass.
            runner._moves = runner._moves[:0]
            pending = device.launch(batch)
            if runner.model.taps is None:
                return pending
            hidden_states = torch.zeros_like(runner.model.taps.read(len(batch.token_ids)))
            return replace(
                pending, result=lambda: replace(pending.result(), hidden_states=hidden_states)
            )

        runner.launch = launch

    Runner.__init__ = initialise_simulated  # type: ignore[assignment, method-assign]


def install_head(
    pass_seconds: float, row_seconds: float, repeated_share: float, is_useless: bool
) -> None:
    """Simulates the steps of every head. The writes to its cache stay real."""
    initialise = StepRunner.__init__

    def initialise_simulated(runner: Any, *arguments: Any) -> None:
        initialise(runner, *arguments)
        logits = logits_by_state(runner.checkpoint.target_config.vocab_size, is_draft=True)
        device = SimulatedDevice(
            _HEAD_SHARE * pass_seconds,
            _HEAD_SHARE * row_seconds,
            logits.roll(1, dims=0) if is_useless else logits,
            repeated_share,
        )

        def step(batch: Batch, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            # A row of the head holds the token of the next position.
            output = device.launch(replace(batch, positions=batch.positions + 1)).result()
            return output.logits, features[: len(output.logits)]

        runner.step = step

    StepRunner.__init__ = initialise_simulated  # type: ignore[assignment, method-assign]


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[3] not in ("target", "draft"):
        sys.exit(__doc__)
    seconds = (float(sys.argv[1]) / 1e3, float(sys.argv[2]) / 1e3)
    share = float(os.environ.get("SIMULATED_REPEATED_SHARE", "0"))
    install(*seconds, is_draft=sys.argv[3] == "draft", repeated_share=share)
    install_head(*seconds, share, is_useless="SIMULATED_USELESS_HEAD" in os.environ)
    main(sys.argv[4:])
