"""Runs a Draftwire service with a timed stand-in for an accelerator's forward pass.

usage: simulated_device.py PASS_MS ROW_MS target|draft DRAFTWIRE_ARGUMENTS...

A pass takes PASS_MS plus ROW_MS for each row, and the wait for it uses no core. Its logits are looked
up by token and position. Much as on the default pair, the draft's first guess is right 77% of the time
and one of its first two 86%, and its probabilities are calibrated. Everything else is the real code:
the scheduler, acceptance, the drafter, gRPC and text. Give it any tiny checkpoint.
"""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np
import torch

from draftwire_cli.main import main
from draftwire_engine.batch import Batch
from draftwire_engine.runner import ForwardOutput, PendingPass, Runner

# A row's token and position are hashed to one of this many states, which is a prime.
STATES = 65521
_TOKEN_FACTOR = 7919
_POSITION_FACTOR = 104729
# The lowest ids are special, such as the end of the text, and are never chosen.
_SPECIAL_TOKENS = 3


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

    def __init__(self, pass_seconds: float, row_seconds: float, logits: torch.Tensor) -> None:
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
        states = (token_ids * _TOKEN_FACTOR + positions * _POSITION_FACTOR) % STATES
        output = ForwardOutput(torch.from_numpy(self._logits[states]))

        def result() -> ForwardOutput:
            time.sleep(max(0.0, done - time.perf_counter()))
            return output

        return PendingPass(result, is_done=lambda: time.perf_counter() >= done)


def install(pass_seconds: float, row_seconds: float, is_draft: bool) -> None:
    """Gives a simulated device to every `Runner` that this process, or a fork of it, makes.

    Its table is built with the runner: after the verifier has forked, and before any pass is timed.
    """
    initialise = Runner.__init__

    def initialise_simulated(runner: Any, *arguments: Any, **options: Any) -> None:
        initialise(runner, *arguments, **options)
        logits = logits_by_state(runner.model.vocab_size, is_draft)
        device = SimulatedDevice(pass_seconds, row_seconds, logits)

        def launch(batch: Batch) -> PendingPass:
            # Pending cache moves are part of the pass.
            runner._moves = runner._moves[:0]
            return device.launch(batch)

        runner.launch = launch

    Runner.__init__ = initialise_simulated  # type: ignore[assignment, method-assign]


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[3] not in ("target", "draft"):
        sys.exit(__doc__)
    install(float(sys.argv[1]) / 1e3, float(sys.argv[2]) / 1e3, is_draft=sys.argv[3] == "draft")
    main(sys.argv[4:])
