"""Times the kernels beside their references on random inputs, for `doctor` and the GPU benchmark."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from draftwire_accept import AcceptRequest, Backend, SamplingParams
from draftwire_accept.reference import ReferenceBackend, select
from draftwire_engine import devices
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Segment, synthetic_segment
from draftwire_engine.cache import sizing
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.model import Model
from draftwire_engine.runner import Runner

# The batch that is timed: this many requests, each with a window of this many rows, over Llama 3's
# vocabulary.
REQUESTS = 8
ROWS = 8
VOCAB_SIZE = 128_256
_RIGHT_GUESSES = 3
# The number of cached tokens behind each pass that is timed.
CONTEXT = 1024

Jobs = dict[str, Callable[[], object]]
"""The work to time, by the name under which it is reported."""


def small_runner(model: Model) -> Runner:
    """Returns a runner whose cache has room for the passes that are timed here."""
    blocks = blocks_for(2 * CONTEXT)
    pools = sizing.SidePools(states=1, records=sizing.MIN_RECORDS)
    # Twice that leaves room for the further records that a recurrent model's cache sets aside.
    return Runner(model, 2 * sizing.bytes_for(model.cache_spec, blocks, pools), blocks)


def median_seconds(
    jobs: Mapping[str, Callable[[], object]], device: torch.device, repeats: int
) -> dict[str, float]:
    """Returns each job's median time. The jobs take turns, after one round that warms them up."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + repeats):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            devices.synchronize(device)
            samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def acceptance_jobs(backend: Backend, device: torch.device, vocabulary: int = VOCAB_SIZE) -> Jobs:
    """Returns jobs that verify chains of guesses under top-p, on `backend` and on the reference.

    The first few guesses are right, since the reference reads only the rows that it reaches.
    """
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(REQUESTS * ROWS, vocabulary, generator=generator)
    logits = logits.bfloat16().to(device)
    requests = []
    for index in range(REQUESTS):
        guesses = [0] * (ROWS - 1)
        params = SamplingParams(temperature=0.8, top_p=0.9, seed=index)
        request = AcceptRequest(params, [0], 1, guesses, parents=range(-1, ROWS - 2))
        for node in range(_RIGHT_GUESSES):
            guesses[node] = select(logits[index * ROWS + node], request, node - 1)
        requests.append(request)
    return {
        "acceptance": partial(backend.accept, logits, requests),
        "acceptance in torch": partial(ReferenceBackend().accept, logits, requests),
    }


def _window(runner: Runner, rows: int, context: int) -> Segment:
    """Returns a chain of guesses behind `context` tokens, or behind as many as there is room for."""
    room = min(runner.model.context_length, runner.cache.block_count * BLOCK_SLOTS)
    context = max(0, min(context, room - rows))
    return synthetic_segment(rows, runner.model.vocab_size, context=context, as_guesses=True)


def pass_jobs(runner: Runner, context: int) -> Jobs:
    """Returns jobs that run a plain decoding step, and a pass over a window."""
    return {
        f"pass of {rows}": partial(runner.forward, [_window(runner, rows, context)])
        for rows in (1, ROWS)
    }


def attention_jobs(runner: Runner, context: int) -> Jobs:
    """Returns jobs that run one layer's attention on Triton and on torch, if the model uses Triton."""
    if runner.model.kernels != "triton":
        return {}
    from draftwire_engine.gpu.checks import AttentionProblem

    layer = runner.model.cache_spec.first_layer
    problem = AttentionProblem(layer, [_window(runner, ROWS, context)], runner.model.device)
    options = LayerOptions(scale=layer.key_dim**-0.5, sliding_window=0, softcap=0.0)
    return {
        "attention": partial(problem.run_triton, options),
        "attention in torch": partial(problem.run_torch, options),
    }
