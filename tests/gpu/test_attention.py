"""The Triton kernels against masked SDPA."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.gpu.metadata import tree_spans
from tests.support.devices import real_gpu


def random_segments(rng):
    """Prefills, decodes and trees, some of whose nodes are cached already, on shuffled blocks."""
    free = rng.sample(range(64), 64)
    segments = []
    for _ in range(rng.randint(1, 3)):
        parents = [
            rng.randint(max(-1, node - 4), node - 1) for node in range(rng.choice([0, 3, 20]))
        ]
        end = rng.choice([1, 16, 33, 150]) + len(parents)
        rows = rng.randint(1, min(end, rng.choice([3, 22])))
        blocks = [free.pop() for _ in range(blocks_for(end))]
        segments.append(Segment(blocks, end - rows, [0] * rows, parents))
    return segments


@pytest.mark.parametrize("seed", range(24))
def test_random_batches_equal_sdpa(device, seed):
    from draftwire_engine.gpu.checks import AttentionProblem

    rng = random.Random(seed)
    kv_heads = 1 + seed % 2
    tolerances = {torch.float32: 2e-5, torch.float16: 5e-3}
    if device.type == "cuda":  # the interpreter has no bfloat16 arithmetic
        tolerances[torch.bfloat16] = 4e-2
    dtype = rng.choice(list(tolerances))
    dims = rng.choice([(16, 16), (6, 6), (80, 48), (128, 128)])
    shape = PagedKVSpec(kv_heads * rng.choice([1, 3, 4, 8]), kv_heads, *dims, dtype)
    options = LayerOptions(
        dims[0] ** -0.5, rng.choice([0, 0, 1, 8, 70]), rng.choice([0.0, 0.0, 2.0])
    )
    segments = random_segments(rng)
    ours, theirs = (AttentionProblem(shape, segments, device) for _ in range(2))
    tolerance = tolerances[dtype]
    torch.testing.assert_close(
        ours.run_triton(options), theirs.run_torch(options), rtol=tolerance, atol=tolerance
    )
    assert torch.equal(ours.cache.layers[0].keys, theirs.cache.layers[0].keys)
    assert torch.equal(ours.cache.layers[0].values, theirs.cache.layers[0].values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("tensor", "bad"), [(1, math.nan), (2, math.nan), (2, math.inf)])
def test_a_guess_that_overflows_spoils_only_the_rows_that_see_it(device, tensor, bad):
    from draftwire_engine.gpu.checks import AttentionProblem

    tree = Segment([0], 3, [0] * 5, (-1, -1, 0, 1))
    problem = AttentionProblem(PagedKVSpec(2, 1, 16, 16, torch.float32), [tree], device)
    problem.cache.layers[0].values[0, 0, 8:] = math.nan  # what an earlier request left
    problem.inputs[tensor][0, 0, 1, 3] = bad
    output = problem.run_triton(LayerOptions(0.25, 0, 0.0))[0]
    assert output.isfinite().all((1, 2)).tolist() == [True, False, True, False, True]


@given(st.lists(st.floats(0, 1), max_size=40))
def test_a_span_holds_exactly_a_nodes_descendants(picks):
    parents = [round(pick * node) - 1 for node, pick in enumerate(picks)]
    spans = tree_spans(np.array(parents, int))
    for node, (order, _) in enumerate(spans):
        line = [node]
        while parents[line[-1]] >= 0:
            line.append(parents[line[-1]])
        assert {other for other, (start, end) in enumerate(spans) if start <= order < end} == set(
            line
        )


@pytest.mark.gpu
def test_the_last_blocks_of_a_cache_past_two_to_the_31st_element():
    device = real_gpu()
    from draftwire_engine.gpu.checks import AttentionProblem

    shape = PagedKVSpec(32, 8, 128, 128, torch.bfloat16)
    last = 2**31 // (8 * 16 * 128) + 2
    problem = AttentionProblem(shape, [Segment([last, 0, last - 1], 40, [0] * 3, (-1, -1))], device)
    options = LayerOptions(0.09, 0, 0.0)
    ours = problem.run_triton(options)
    theirs = problem.run_torch(options)
    torch.testing.assert_close(ours, theirs, rtol=4e-2, atol=4e-2)
