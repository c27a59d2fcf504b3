"""How batches are cut into tiles and splits, and what of their block tables is uploaded."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from draftwire_engine.batch import Batch, Segment, synthetic_segment
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.gpu import device_tables
from draftwire_engine.gpu.device_tables import DeviceBlockTables
from draftwire_engine.gpu.metadata import LaunchShape, upload
from draftwire_engine.gpu.runtime import GRAPH_SIZES, GpuRuntime
from draftwire_engine.gpu.tiling import DECODE, Tiling

CPU = torch.device("cpu")
MI300X_COMPUTE_UNITS = 304


def tiling_for(kv_heads):
    spec = CacheSpec({0: PagedKVSpec(8 * kv_heads, kv_heads, 128, 128, torch.bfloat16)})
    return Tiling.for_programs(spec, 2 * MI300X_COMPUTE_UNITS)


@pytest.mark.parametrize("kv_heads", [8, 4, 1])
def test_one_long_stream_has_a_program_for_every_compute_unit(kv_heads):
    batch = Batch.of([synthetic_segment(1, 10, context=20_000)])
    shape = upload(batch, tiling_for(kv_heads), CPU).shape
    assert shape.decode_splits * kv_heads >= MI300X_COMPUTE_UNITS


def test_a_long_stream_among_short_ones_gets_the_splits():
    contexts = [100] * 255 + [100_000]
    batch = Batch.of([synthetic_segment(1, 10, context=context) for context in contexts])
    splits = tiling_for(8).cut(batch, with_prefill=True)[DECODE].splits
    assert (splits[:-1].max(), splits[-1]) == (1, 60)


def test_a_prompt_gets_prefill_tiles_and_nothing_to_combine():
    shape = upload(Batch.of([synthetic_segment(1000, 10)]), tiling_for(8), CPU).shape
    assert (shape.decode_splits, shape.prefill_splits, shape.partials) == (0, 8, 0)


@pytest.mark.parametrize("seed", range(6))
def test_a_graphs_shape_holds_every_batch_of_its_rows(seed):
    rng = random.Random(seed)
    tiling = replace(tiling_for(rng.choice([1, 8])), invariant_splits=8 * (seed == 0))
    for size in GRAPH_SIZES:
        lengths = []
        while left := size - sum(lengths):
            lengths.append(min(left, rng.choice([[1], [1, 9, 32], [32, 129, 1024]][seed % 3])))
        contexts = rng.choices([0, 500, 30_000], [20, 5, 1], k=len(lengths))
        batch = Batch.of(
            [
                synthetic_segment(rows, 10, context=context)
                for rows, context in zip(lengths, contexts, strict=True)
            ]
        )
        shape = LaunchShape.for_graph(size, tiling)
        partials = 0
        for kind, tiles in tiling.cut(batch, shape.prefill_splits > 0).items():
            room = shape.decode_splits if kind is DECODE else shape.prefill_splits
            assert tiles.splits.sum() <= room
            partials += (tiles.row_counts * tiles.splits * (tiles.splits > 1)).sum()
        assert partials <= shape.partials


def batch_of(tables):
    batch = Batch.of([Segment(blocks, 0, [0]) for blocks in tables.values()])
    return replace(batch, seqs=np.array(list(tables)))


def test_only_new_entries_of_block_tables_are_uploaded():
    tables = DeviceBlockTables(CPU, capacity=64)
    tables.update(batch_of({5: [1, 2, 3], 2: [4, 5, 6]}))
    with mock.patch.object(device_tables, "pinned_for", wraps=device_tables.pinned_for) as copy:
        tables.update(batch_of({2: [4, 5, 6], 5: [1, 2, 3]}))
        assert not copy.called
        tables.update(batch_of({5: [1, 2, 3, 7]}))
        assert copy.call_args.args[1].tolist() == [[23], [7]]


def test_the_device_holds_each_batchs_tables_as_they_widen_and_sequences_change():
    rng = random.Random(0)
    tables = DeviceBlockTables(CPU, capacity=64)
    for _ in range(200):
        seqs = rng.sample(range(rng.choice([4, 8, 16])), 3)
        wanted = {seq: rng.choices(range(3), k=rng.randint(1, 9)) for seq in seqs}
        starts = tables.update(batch_of(wanted))
        width = max(map(len, wanted.values()))
        if starts is None:
            assert (max(seqs) + 1) * 2 * width > 64
            continue
        for start, blocks in zip(starts, wanted.values(), strict=True):
            assert tables.entries[start : start + len(blocks)].tolist() == blocks


def test_graphs_reach_1024_rows_or_the_first_size_that_holds_the_largest_pass():
    largest = [GpuRuntime().for_rows_up_to(rows).graph_sizes[-1] for rows in (256, 300, 8192)]
    assert largest == [256, 320, 1024]
