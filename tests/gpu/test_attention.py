"""The Triton kernels against masked SDPA."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire_engine import devices
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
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


GROUPED = PagedKVSpec(3, 1, 16, 16, torch.float32)
LATENT = PagedKVSpec(10, 1, 40, 32, torch.float32, latent=True)
PLAIN = LayerOptions(0.25, 0, 0.0)
SINKS = torch.tensor([-1.0, 2.0, 5.0])
VARIANTS = {
    "plain": (GROUPED, PLAIN),
    "sinks in a window": (GROUPED, LayerOptions(0.25, 70, 0.0, sinks=SINKS)),
    "chunks": (GROUPED, LayerOptions(0.25, 0, 0.0, chunk_size=65)),
    "latent": (LATENT, PLAIN),
    "FP8": (replace(GROUPED, fp8_dtype=torch.float8_e4m3fn), PLAIN),
    "FP8 latent": (replace(LATENT, num_heads=2, fp8_dtype=torch.float8_e4m3fn), PLAIN),
}


def variant_on(device, name):
    layer, options = VARIANTS[name]
    if layer.fp8_dtype:
        layer = replace(layer, fp8_dtype=devices.fp8_dtype(device))
    return layer, replace(options, sinks=None if options.sinks is None else SINKS.to(device))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_prefill_beside_a_split_tree_equals_sdpa(device, name):
    """The tree crosses a step's and a chunk's end, and one of its keys is too large for FP8."""
    from draftwire_engine.gpu.checks import AttentionProblem

    layer, options = variant_on(device, name)
    tree = Segment(range(9), 126, [0] * 7, (-1, -1, 0, 1, 3, 4))
    prefill = Segment(range(9, 18), 100, [0] * 33)
    ours, theirs = (AttentionProblem(layer, [tree, prefill], device) for _ in range(2))
    if layer.fp8_dtype:
        ours.inputs[1][0, 0, 3, -1] = theirs.inputs[1][0, 0, 3, -1] = -1000
    assert ours.metadata.shape.prefill_splits == 1 < ours.metadata.shape.decode_splits
    torch.testing.assert_close(
        ours.run_triton(options), theirs.run_torch(options), rtol=1e-4, atol=1e-4
    )
    for actual, expected in zip(ours.cache.layers[0], theirs.cache.layers[0], strict=True):
        assert torch.equal(actual.float(), expected.float())


def test_a_prefill_behind_a_long_context_is_split(device):
    from draftwire_engine.gpu.checks import AttentionProblem

    problem = AttentionProblem(
        replace(GROUPED, num_heads=1), [Segment(range(67), 1030, [0] * 32)], device
    )
    assert problem.metadata.shape.prefill_splits == 2
    torch.testing.assert_close(problem.run_triton(PLAIN), problem.run_torch(PLAIN))


def outputs_of_a_path(device, layer, options, invariant):
    """Returns the outputs of the same six tokens, which cross a step's end, arriving in five ways."""
    from draftwire_engine.gpu.checks import AttentionProblem

    blocks = range(10)
    first = 124
    tokens = AttentionProblem(layer, [Segment(blocks, first, [0] * 6)], device)

    def run(*passes):
        """Each pass is its segments, and the rows that hold the next of the six tokens."""
        cache = None
        outputs = []
        for segments, rows in passes:
            problem = AttentionProblem(layer, segments, device, invariant)
            if cache is None:
                cache = problem.cache
                for tensor, wanted in zip(cache.layers[0], tokens.cache.layers[0], strict=True):
                    tensor[: len(blocks)] = wanted
            problem.cache = cache
            done = len(outputs)
            for tensor, wanted in zip(problem.inputs, tokens.inputs, strict=True):
                tensor[:, :, rows] = wanted[:, :, done : done + len(rows)]
            outputs += problem.run_triton(options)[0, rows]
        return torch.stack(outputs)

    neighbour = Segment(range(10, 30), 300, [0] * 3, (-1, -1))
    bushy = (-1, -1, -1, 2, 0, 2, 5, 1, 6, 6, 4, *[0] * 7, 9)
    return {
        "alone": run(*(([Segment(blocks, first + n, [0])], [0]) for n in range(6))),
        "in a batch": run(([neighbour, Segment(blocks, first, [0] * 6)], [3, 4, 5, 6, 7, 8])),
        "in two chunks": run(
            ([Segment(blocks, first, [0] * 2)], [0, 1]),
            ([Segment(blocks, first + 2, [0] * 32)], [0, 1, 2, 3]),
        ),
        "in a tree": run(([Segment(blocks, first, [0] * 20, bushy)], [0, 3, 6, 7, 10, 19])),
        "behind cached nodes": run(
            ([Segment(blocks, first, [0] * 7, bushy[:6])], [0, 3, 6]),
            ([Segment(blocks, first + 7, [0] * 13, bushy)], [0, 3, 12]),
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        *(pytest.param(name, marks=pytest.mark.slow) for name in list(VARIANTS)[1:-1]),
    ],
)
def test_invariant_attention_gives_a_token_the_same_bits_however_it_arrives(device, name):
    outputs = outputs_of_a_path(device, *variant_on(device, name), invariant=True)
    alone = outputs["alone"]
    assert [way for way, output in outputs.items() if not torch.equal(output, alone)] == []


def test_the_usual_attention_gives_it_other_bits(device):
    outputs = outputs_of_a_path(device, GROUPED, PLAIN, invariant=False)
    for output in outputs.values():
        torch.testing.assert_close(output, outputs["alone"])
    assert not torch.equal(outputs["in a tree"], outputs["alone"])


@pytest.mark.parametrize("name", ["sinks in a window", "chunks"])
def test_invariant_attention_passes_the_check_at_start_up(device, name):
    from draftwire_engine.gpu.checks import check_attention

    layer, options = variant_on(device, name)
    check_attention(CacheSpec({0: layer}), {0: options}, device, invariant=True)


def test_the_kernel_moves_any_slots_as_torch_does(device):
    """A permutation overwrites every source, and 40 moves of the widest head take three steps."""
    from draftwire_engine.gpu.attention import move_with_kernel

    wide = PagedKVSpec(2, 2, 6, 400, torch.float16)
    spec = CacheSpec({0: wide, 1: LATENT, 2: wide}, transposed_keys=False)
    ours, theirs = (KVCache(spec, 3, device) for _ in range(2))
    for stack, same in zip(ours.stacks, theirs.stacks, strict=True):
        same.copy_(stack.normal_())
    ours.mover = move_with_kernel
    rng = np.random.default_rng(0)
    slots = rng.permutation(48)[:40]
    moves = np.column_stack((slots, rng.permutation(slots)))
    ours.move(moves)
    theirs.move(moves)
    assert all(map(torch.equal, ours.stacks, theirs.stacks))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_latent_that_overflows_spoils_only_the_rows_that_see_it(device):
    from draftwire_engine.gpu.checks import AttentionProblem

    problem = AttentionProblem(LATENT, [Segment([0], 3, [0] * 5, (-1, -1, 0, 1))], device)
    problem.inputs[1][0, 0, 1, 3] = math.inf
    output = problem.run_triton(PLAIN)[0]
    assert output.isfinite().all((1, 2)).tolist() == [True, False, True, False, True]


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
