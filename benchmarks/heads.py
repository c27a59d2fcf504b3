"""The cases for draft heads: what a useless one costs, and what one gains beside the lookup."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks import tiny
from benchmarks.figures import Figures, against_plain
from benchmarks.rig import Rig
from benchmarks.simulated import TARGETS, SimulatedPair, SimulatedService
from benchmarks.steady_state import SteadyState
from benchmarks.timing import generate, interleave
from draftwire import Client
from draftwire_cli.evaluate.measure import Timing, in_turn
from draftwire_cli.pair import free_address
from draftwire_engine.heads.eagle3 import Eagle3Config, Eagle3Head
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_serving.config import DraftConfig, VerifierConfig

_DEVICE = TARGETS["8b"]
_STREAMS = (1, 16, 64)
# One stream can pass 4,096 tokens within a run.
_CONTEXT_LENGTH = 32768
_WARM_UP_SECONDS = 0.1
# Published EAGLE-3 heads have this many logits.
_DRAFT_VOCAB_SIZE = 32000
# Real models are slow on a CPU, so only the first few prompts are used.
_PROMPTS = 6


@contextmanager
def random_head(target_model: str) -> Iterator[str]:
    """Yields the folder of an EAGLE-3 head of the usual size for a Llama target, with random weights."""
    target = Checkpoint.find(target_model).config
    layers = target.num_hidden_layers
    draft_vocab_size = min(_DRAFT_VOCAB_SIZE, target.vocab_size)
    fields = target.to_dict() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": [min(2, layers), layers // 2, max(layers - 3, 0)],
    }
    torch.manual_seed(0)
    head = Eagle3Head(Eagle3Config.read(fields, layers), target.hidden_size)
    tensors = {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}
    del tensors["embed_tokens.weight"]
    tensors["d2t"] = torch.zeros(draft_vocab_size, dtype=torch.long)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        save_file(tensors, Path(folder, "model.safetensors"))
        yield folder


def useless_head(rig: Rig) -> Figures:
    """One stream on a verifier whose head has random weights, and on one with no head."""

    def cold(client: Client, prompt: Sequence[int]) -> Timing:
        return generate(client, prompt, cache_salt=secrets.token_hex(8))

    with ExitStack() as stack:
        head = stack.enter_context(random_head(rig.target_model))
        sides = {}
        for name, draft_head in (("plain", None), ("useless head", head)):
            verifier = stack.enter_context(rig.verifier(cache_gib=1, draft_head=draft_head))
            client = stack.enter_context(
                rig.client(verifier.address, draft_model=None, lookup=False)
            )
            # The head's first trial is part of its cost, so only plain decoding warms up.
            generate(client, rig.long_text(24), max_tokens=4, max_draft_tokens=0)
            sides[name] = partial(cold, client)
        return against_plain(interleave(sides, rig.prompts[:_PROMPTS]))


class _Side(NamedTuple):
    has_head: bool
    lookup: bool


def useless_head_simulated(rig: Rig) -> Figures:
    """A head that guesses at random, on a simulated accelerator with an 8 ms pass."""
    sides = {"plain": _Side(False, lookup=False), "useless head": _Side(True, lookup=False)}
    figures: Figures = {}
    for row, runs in _simulate(rig, sides, ["SIMULATED_USELESS_HEAD=1"]):
        figures |= _compare(row, runs, "useless head", ["plain"])
    return figures


def head_and_lookup(rig: Rig) -> Figures:
    """A head and the lookup, together and alone, on a simulated accelerator with an 8 ms pass."""
    sides = {
        "lookup": _Side(False, lookup=True),
        "head": _Side(True, lookup=False),
        "both": _Side(True, lookup=True),
    }
    share = rig.simulation.repeated_share
    figures: Figures = {}
    for row, runs in _simulate(rig, sides, [f"SIMULATED_REPEATED_SHARE={share}"]):
        figures |= _compare(f"{share:.0%} repeated, {row}", runs, "both", ["lookup", "head"])
    return figures


def _simulate(
    rig: Rig, sides: Mapping[str, _Side], variables: Sequence[str]
) -> Iterator[tuple[str, dict[str, list[SteadyState]]]]:
    """Yields each load's runs. Every side has services of its own, which idle while another's run."""
    with ExitStack() as stack:
        model = stack.enter_context(tiny.one_layer_model(context_length=_CONTEXT_LENGTH))
        head = stack.enter_context(random_head(model))
        pairs = {
            name: _start_pair(stack, model, head if side.has_head else None, side.lookup, variables)
            for name, side in sides.items()
        }
        for pair in pairs.values():
            pair.draft.wait_ready(pair.verifier)
        for pair in pairs.values():
            pair.measure(1, 0, _WARM_UP_SECONDS, {})
        for streams in rig.simulation.streams or _STREAMS:
            runs: dict[str, list[SteadyState]] = {name: [] for name in sides}
            for repeat in range(rig.repeats):
                for name in in_turn(sides, repeat):
                    runs[name].append(
                        pairs[name].measure(streams, repeat, rig.simulation.seconds, {})
                    )
            yield f"8b x {streams}", runs


def _start_pair(
    stack: ExitStack, model: str, head: str | None, lookup: bool, variables: Sequence[str]
) -> SimulatedPair:
    verifier_core, draft_core, *_ = sorted(os.sched_getaffinity(0))
    target: dict[str, Any] = {"target_model": model, "device": "cpu", "draft_head": head}
    verifier_config = VerifierConfig(listen=free_address(), max_running=256, **target)
    draft_config = DraftConfig(
        listen=free_address(), verifier_address=verifier_config.listen, lookup=lookup
    )
    verifier = SimulatedService(verifier_config, _DEVICE, verifier_core, variables)
    draft = SimulatedService(draft_config, _DEVICE, draft_core)
    return SimulatedPair(stack.enter_context(verifier), stack.enter_context(draft), _CONTEXT_LENGTH)


def _compare(
    row: str, runs: Mapping[str, list[SteadyState]], name: str, rivals: Sequence[str]
) -> Figures:
    rates = {side: mean(run.tokens_per_second for run in runs[side]) for side in runs}
    figures: Figures = {}
    for side, rate in rates.items():
        figures[f"{side}: tokens/s"] = rate
        figures[f"{side}: share of tokens guessed"] = mean(run.accepted_share for run in runs[side])
    best = rivals[0] if len(rivals) == 1 else "the better alone"
    figures[f"{name} / {best}"] = rates[name] / max(rates[rival] for rival in rivals)
    figures["ids are equal"] = all(
        all(map(SteadyState.agrees_with, runs[name], runs[rival])) for rival in rivals
    )
    return {f"{row}, {key}": value for key, value in figures.items()}
