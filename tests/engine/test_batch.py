"""Batches as arrays, and the cache moves between passes."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.sizing import Load
from draftwire_engine.runner import Runner
from tests.engine.test_models import IDS, load


def random_segment(rng):
    parents = [rng.randint(-1, node - 1) for node in range(rng.choice([0, 1, 9]))]
    end_slot = rng.randint(1, 40) + len(parents)
    rows = rng.randint(1, end_slot)
    return Segment(
        blocks=rng.sample(range(99), blocks_for(end_slot)),
        first_slot=end_slot - rows,
        token_ids=rng.choices(range(99), k=rows),
        parents=parents,
        logits_indices=sorted(rng.sample(range(rows), rng.randint(0, rows))),
    )


@pytest.mark.parametrize("seed", range(20))
def test_segments_survive_the_trip_through_arrays(seed):
    rng = random.Random(seed)
    segments = [random_segment(rng) for _ in range(seed % 5)]
    assert Batch.of(segments).segments == segments


def test_logits_are_asked_for_by_tree():
    decode = Segment([0], 3, [1])
    chunk = Segment([1], 0, [2, 3])
    window = Segment([2], 0, [4, 5, 6, 7], parents=(-1, 0))
    batch = Batch.of([decode, chunk, window])
    wanted = batch.with_logits_for_trees(np.array([True, False, True])).logits_indices
    assert batch.token_ids[wanted].tolist() == [1, 5, 6, 7]


def test_rows_past_the_block_table_are_refused():
    with pytest.raises(ValueError, match="past its blocks"):
        Batch.of([Segment([0], 16, [1]), Segment([1, 2], 0, [1])])
    with pytest.raises(ValueError, match="past its blocks"):
        replace(Batch.of([Segment([0], 0, [1])]), first_slots=np.array([16])).check_blocks()


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("offsets", [[2, -1], [1, 0, 2, -1], [0, 0], []])
def test_logits_come_in_the_order_asked_for(zoo, fuse, offsets):
    runner = Runner(load(zoo.model(), fuse=fuse), 1 << 20, 2)
    segment = Segment([0], 0, IDS[:4], (-1, -1, 0), range(4))
    offsets = np.array(offsets, int)
    expected = runner.forward([segment])[offsets + 1]
    batch = Batch.of([segment]).with_logits_for(np.zeros_like(offsets), offsets)
    torch.testing.assert_close(runner.launch(batch).result().logits, expected)


@pytest.mark.parametrize("fails_in", ["moving", "the model", "the caller"])
def test_moves_are_made_exactly_once_when_a_pass_fails(zoo, fails_in):
    runner = Runner(load(zoo.model()), 1 << 20, 2)
    expected = runner.forward([Segment([1], 0, IDS[:4], (), (3,))])
    runner.forward([Segment([0], 0, [IDS[0], 7, IDS[1], IDS[2]], (-1, -1, 1))])
    # Slot 2 is both a source and a destination, so making these twice is as wrong as not at all.
    runner.move_slots(np.array([2, 3]), np.array([1, 2]))

    following = [Segment([0], 3, [IDS[3]], (), (0,))]
    if fails_in == "the caller":
        runner.launch(Batch.of(following))
    else:
        part = (runner.cache, "move") if fails_in == "moving" else (runner, "_forward")
        with mock.patch.object(*part, side_effect=MemoryError), pytest.raises(MemoryError):
            runner.forward(following)
    torch.testing.assert_close(runner.forward(following), expected)


@pytest.mark.parametrize("moves_before", [0, 1])
def test_each_pool_makes_its_moves_exactly_once_when_the_other_fails(zoo, moves_before):
    runner = Runner(load(zoo.model("gemma3_text")), 1 << 20, 8, Load(sequences=1, rows=16))
    cache = runner.cache
    stacks = [cache.stacks[0], cache.window_stacks[0]]
    for stack in stacks:
        stack[:, 1, :, :4] = torch.arange(4.0)[:, None]
    for first_slot in (BLOCK_SLOTS, (cache.block_count + 1) * BLOCK_SLOTS):
        runner.move_slots(first_slot + np.array([2, 3]), first_slot + np.array([1, 2]))

    following = [Segment([0], 0, IDS[:1], (), (0,))]
    outcomes = [mock.DEFAULT] * moves_before + [MemoryError]
    failing = mock.patch.object(cache, "mover", wraps=cache.mover, side_effect=outcomes)
    with failing, pytest.raises(MemoryError):
        runner.forward(following)
    runner.forward(following)
    assert [stack[0, 1, 0, :4, 0].tolist() for stack in stacks] == [[0, 2, 3, 3]] * 2
