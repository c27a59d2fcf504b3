"""Times the kernels beside their references, on random inputs. For `doctor` and the GPU benchmark."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from draftwire_accept import AcceptRequest, Backend, SamplingParams
from draftwire_accept.reference import ReferenceBackend, select
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.runner import Runner

ACCEPTANCE_SHAPE = REQUESTS, ROWS, VOCABULARY = 8, 8, 128_256


def median_seconds(
    jobs: Mapping[str, Callable[[], object]], device: torch.device, repeats: int
) -> dict[str, float]:
    """The jobs take turns, after one untimed round."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + repeats):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[1:]) for name, own in samples.items()}


def acceptance_jobs(
    backend: Backend, device: torch.device, vocabulary: int = VOCABULARY
) -> dict[str, Callable[[], object]]:
    """Top-p chains of which three guesses are right. The reference reads only the rows that it reaches."""
    generator = torch.Generator().manual_seed(0)
    logits = (
        (3 * torch.randn(REQUESTS * ROWS, vocabulary, generator=generator)).bfloat16().to(device)
    )
    requests = []
    for index in range(REQUESTS):
        guesses, settings = [0] * (ROWS - 1), SamplingParams(temperature=0.8, top_p=0.9, seed=index)
        requests.append(AcceptRequest(settings, [0], 1, guesses, range(-1, ROWS - 2)))
        for node in range(3):
            guesses[node] = select(logits[index * ROWS + node], requests[-1], node - 1)
    sides = {"acceptance": backend, "acceptance in torch": ReferenceBackend()}
    return {name: partial(side.accept, logits, requests) for name, side in sides.items()}


def _window(runner: Runner, rows: int, context: int) -> Segment:
    room = min(runner.model.context_length, runner.cache.block_count * BLOCK_SLOTS)
    context = max(0, min(context, room - rows))
    return Segment(
        range(blocks_for(context + rows)), context, [1] * rows, range(-1, rows - 2), range(rows)
    )


def pass_jobs(runner: Runner, context: int) -> dict[str, Callable[[], object]]:
    return {
        f"pass of {n}": partial(runner.forward, [_window(runner, n, context)]) for n in (1, ROWS)
    }


def attention_jobs(runner: Runner, context: int) -> dict[str, Callable[[], object]]:
    """One layer, if it is on the Triton kernels."""
    if runner.model.kernels != "triton":
        return {}
    from draftwire_engine.gpu.checks import AttentionProblem

    shape = runner.model.cache_shape
    problem = AttentionProblem(shape, [_window(runner, ROWS, context)], runner.model.device)
    options = LayerOptions(shape.key_dim**-0.5, 0, 0.0)
    sides = {"attention": "triton", "attention in torch": "torch"}
    return {name: partial(problem.run, side, options) for name, side in sides.items()}
