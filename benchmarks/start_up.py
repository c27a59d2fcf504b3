"""Times a pair from the start of its processes until it is ready, with the models' files cached."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple

from benchmarks.cpu_time import cpu_seconds, with_children
from benchmarks.figures import Figures
from benchmarks.rig import Rig
from benchmarks.timing import generate
from draftwire import Client
from draftwire_cli.evaluate.measure import in_turn
from draftwire_cli.pair import Pair, free_address, pair_configs

_PROMPT = list(range(100, 116))


class _Start(NamedTuple):
    seconds: float
    cpu_seconds: float
    outputs: object


def _start_once(rig: Rig) -> _Start:
    """Starts a pair as `draftwire serve` does, has it write a few tokens, and stops it."""
    models = {"target_model": rig.target_model, "draft_model": rig.draft_model}
    configs = pair_configs({**models, "listen": free_address(), "grace_period": 0})
    started = time.perf_counter()
    with Pair(*configs, log_level="warning", launcher=rig.launcher) as pair:
        pair.wait_ready()
        seconds = time.perf_counter() - started
        used = sum(
            cpu_seconds(with_children(part.process.pid)) for part in (pair.verifier, pair.draft)
        )
        with Client(pair.draft.address) as client:
            return _Start(seconds, used, generate(client, _PROMPT, max_tokens=8).outputs)


def start_up(rig: Rig) -> Figures:
    """Seconds until the pair is ready, beside --other-checkout if given. One pair runs at a time."""
    sides = {"this": rig}
    if rig.other_checkout:
        sides["other"] = rig.from_checkout(rig.other_checkout)
    # A first start of each fills the page cache, and Numba's cache of compiled loops.
    starts = {name: [_start_once(side)] for name, side in sides.items()}
    for repeat in range(rig.repeats):
        for name in in_turn(sides, repeat):
            starts[name].append(_start_once(sides[name]))

    figures: Figures = {}
    for name, (first, *later) in starts.items():
        figures[f"{name}: seconds of the first start, which may compile"] = first.seconds
        figures[f"{name}: seconds until ready"] = statistics.median(run.seconds for run in later)
        figures[f"{name}: CPU seconds"] = statistics.median(run.cpu_seconds for run in later)
    if rig.other_checkout:
        ours, theirs = (figures[f"{name}: seconds until ready"] for name in sides)
        figures["this / other: seconds until ready"] = ours / theirs
    outputs = [run.outputs for runs in starts.values() for run in runs]
    figures["every start gave the same ids"] = all(output == outputs[0] for output in outputs)
    return figures
