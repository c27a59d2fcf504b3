"""The services at an accelerator's pace: real processes, with simulated_device.py as their models."""

from __future__ import annotations

import asyncio
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import psutil

from benchmarks import steady_state, tiny
from benchmarks.cpu_time import with_children
from benchmarks.figures import Figures
from benchmarks.steady_state import SteadyState
from draftwire.messages import build_request
from draftwire_cli.evaluate.measure import in_turn
from draftwire_cli.pair import Service, free_address
from draftwire_serving.config import DraftConfig, VerifierConfig


@dataclass(frozen=True)
class Device:
    """The timing of a model on an accelerator."""

    pass_ms: float
    row_ms: float
    # The loads that it is measured at by default.
    streams: Sequence[int] = ()

    def plain_rate(self, streams: int) -> float:
        """Returns the tokens a second that plain decoding would give with a free host."""
        return 1e3 * streams / (self.pass_ms + self.row_ms * streams)


TARGETS = {
    "8b": Device(8, 0.03, streams=(1, 4, 16, 64, 256)),
    "70b": Device(25, 0.12, streams=(1, 16, 64, 256)),
}
_DRAFT = Device(1, 0.004)
_MIN_MAX_RUNNING = 256
_WARM_UP_STREAMS = 4
_WARM_UP_SECONDS = 0.1
# The stand-in's target is certain of each token, so shared noise can only mislead its draft. These
# values are mild, so that they cost the host's time and not accepted guesses.
_SAMPLING_OPTIONS = {
    "temperature": 0.1,
    "seed": 1,
    "top_p": 0.9,
    "repetition_penalty": 1.05,
    "frequency_penalty": 0.01,
    "presence_penalty": 0.1,
    "top_logprobs": 5,
}
_WITH_OPTIONS = " with options"


@dataclass(frozen=True)
class Simulation:
    """Which rows of the table to measure, and for how long. An empty choice means all."""

    devices: Sequence[str] = ()
    streams: Sequence[int] = ()
    seconds: float = 3.0
    sampling_options: bool = False
    # The share of the text that repeats itself, for the case of a head beside the lookup.
    repeated_share: float = 0.5

    def run(self, repeats: int) -> Figures:
        figures: Figures = {}
        with tiny.one_layer_model() as model:
            for name in self.devices or TARGETS:
                device = TARGETS[name]
                loads = self.streams or device.streams
                with _simulated_pair(model, device, max(*loads, _MIN_MAX_RUNNING)) as pair:
                    pair.measure(_WARM_UP_STREAMS, 0, _WARM_UP_SECONDS, {})
                    for streams in loads:
                        row = f"{name} x {streams}"
                        runs = self._runs(pair, streams, repeats)
                        found = _figures(runs, device.plain_rate(streams))
                        print(f"  {row}: {_summary(found)}", flush=True)
                        figures |= {f"{row}, {key}": value for key, value in found.items()}
        return figures

    def _runs(
        self, pair: SimulatedPair, streams: int, repeats: int
    ) -> dict[str, list[SteadyState]]:
        sides: dict[str, dict[str, Any]] = {"plain": {"max_draft_tokens": 0}, "speculative": {}}
        if self.sampling_options:
            sides |= {name + _WITH_OPTIONS: sides[name] | _SAMPLING_OPTIONS for name in sides}
        runs: dict[str, list[SteadyState]] = {name: [] for name in sides}
        for repeat in range(repeats):
            for name in in_turn(sides, repeat):
                runs[name].append(pair.measure(streams, repeat, self.seconds, sides[name]))
        return runs


class SimulatedService(Service):
    """A service that has one core, and a simulated device. `variables` are NAME=VALUE."""

    def __init__(
        self,
        config: VerifierConfig | DraftConfig,
        device: Device,
        core: int,
        variables: Sequence[str] = (),
    ) -> None:
        super().__init__(config, "warning")
        script = Path(__file__).with_name("simulated_device.py")
        role = "target" if self.name == "verifier" else "draft"
        self._command = ["env", *variables, "taskset", "--cpu-list", str(core)]
        self._command += [sys.executable, "-P", str(script)]
        self._command += [str(device.pass_ms), str(device.row_ms), role, self.name]


@dataclass(frozen=True)
class SimulatedPair:
    verifier: Service
    draft: Service
    context_length: int = tiny.CONTEXT_LENGTH

    def measure(
        self, streams: int, seed: int, seconds: float, options: Mapping[str, Any]
    ) -> SteadyState:
        settings: dict[str, Any] = {"temperature": 0, "ignore_eos": True, **options}
        requests = [
            build_request(
                prompt,
                max_tokens=self.context_length - len(prompt),
                cache_salt=secrets.token_hex(8),
                **settings,
            )
            for prompt in tiny.random_prompts(streams, seed)
        ]
        verifier, *engine = with_children(self.verifier.process.pid)
        processes = {
            "engine": engine,
            "verifier's API": [verifier],
            "draft service": with_children(self.draft.process.pid),
            "client": [psutil.Process()],
        }
        return asyncio.run(steady_state.measure(self.draft.address, requests, seconds, processes))


@contextmanager
def _simulated_pair(model: str, target: Device, max_running: int) -> Iterator[SimulatedPair]:
    verifier_core, draft_core, *_ = sorted(os.sched_getaffinity(0))
    verifier_config = VerifierConfig(
        target_model=model, listen=free_address(), device="cpu", max_running=max_running
    )
    draft_config = DraftConfig(
        draft_model=model,
        listen=free_address(),
        draft_device="cpu",
        verifier_address=verifier_config.listen,
    )
    with (
        SimulatedService(verifier_config, target, verifier_core) as verifier,
        SimulatedService(draft_config, _DRAFT, draft_core) as draft,
    ):
        draft.wait_ready(verifier)
        yield SimulatedPair(verifier, draft)


def _figures(runs: Mapping[str, Sequence[SteadyState]], device_rate: float) -> Figures:
    rates = {name: mean(run.tokens_per_second for run in side) for name, side in runs.items()}
    figures: Figures = {}
    for name, side in runs.items():
        figures[f"{name} / device"] = rates[name] / device_rate
        figures[f"{name}: tokens/s"] = rates[name]
        figures[f"{name}: messages/s"] = mean(run.messages_per_second for run in side)
        for process in side[0].cpu_shares:
            figures[f"{name}: CPU of {process}"] = mean(run.cpu_shares[process] for run in side)
        if name.startswith("speculative"):
            plain = name.replace("speculative", "plain")
            figures[f"{name}: share of tokens guessed"] = mean(run.accepted_share for run in side)
            figures[f"{name} / plain"] = rates[name] / rates[plain]
            figures[f"{name}: ids equal plain"] = all(
                map(SteadyState.agrees_with, side, runs[plain])
            )
        if name.endswith(_WITH_OPTIONS):
            figures[f"{name} / without"] = rates[name] / rates[name.removesuffix(_WITH_OPTIONS)]
    return figures


def _summary(figures: Figures) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items() if " / " in name)
