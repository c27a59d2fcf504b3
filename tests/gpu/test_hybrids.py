"""Delta nets and freed windows on the GPU path."""

import pytest
import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.states import StateCache, StateSpec
from draftwire_engine.delta_net import metadata
from draftwire_engine.delta_net.checks import check_delta_net
from draftwire_engine.delta_net.layer import DeltaNetInputs
from draftwire_engine.delta_net.reference import TorchRecurrence
from tests.gpu.test_engine import bench_on
from tests.hybrid.test_delta_nets import cached_tokens, text
from tests.services.test_families import EXACT_DRAFT, SAMPLED, assert_is_stock
from tests.support.bench import second_siblings
from tests.support.devices import reads_back, take_turns
from tests.support.oracle import Oracle
from tests.support.services import serve

# One delta net with two value heads keeps the interpreter quick.
ONE_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@pytest.mark.parametrize(
    "spec",
    [
        StateSpec((0,), 2, 4, 12, 8, 4, torch.float32),
        StateSpec((0,), 1, 1, 16, 40, 2, torch.float16),
    ],
    ids=["grouped heads", "two tiles"],
)
def test_the_kernels_equal_the_reference(device, spec, monkeypatch):
    from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

    if device.type == "cpu":
        # Only on AMD does float32 go in chunks, and its tolerance is the tightest.
        monkeypatch.setattr(torch.version, "hip", "7.2")
    check_delta_net(TritonRecurrence.for_batch, spec, device)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", ONE_DELTA_NET),
        ("gemma3_text", {}),
        pytest.param("qwen3_next", ONE_DELTA_NET, marks=pytest.mark.slow),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
    ],
)
def test_replayed_passes_give_stock_tokens_and_read_back_once(device, zoo, family, settings):
    folder = zoo.model(family, **settings)
    stock = Oracle(folder)
    bench = bench_on(device, folder)
    runner = bench.target.runner
    assert all(runner.fast_paths.values())
    assert runner.fast_paths["graphs"]
    assert runner.cache.windowed or runner.fast_paths["delta_net"]

    prompt = text(28)
    truth = stock.generate(prompt, 9, seed=0, **SAMPLED)
    options = {"max_draft_tokens": 4, "seed": 0, **SAMPLED}
    run = bench.submit(prompt, second_siblings(truth, 2), max_tokens=9, **options)
    while not run.output:
        bench.step()
    while not run.done:
        with reads_back() as reads:
            bench.step()
        assert len(reads) == 1, reads
    assert (run.output, run.accepted) == (truth, [2, 2, 2])

    turn = bench.generate(prompt + truth, max_tokens=2, **options)
    assert cached_tokens(turn) == 32
    assert_is_stock(stock, prompt + truth, turn.output, 2, seed=0)


def test_a_row_that_overflows_in_a_chunk_spoils_no_row_before_it(device):
    from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

    spec = StateSpec((0,), 1, 1, 16, 16, 4, torch.float16)
    cache = StateCache(
        spec, 1, 1, lambda size, dtype: torch.zeros(size, dtype=dtype, device=device)
    )
    qkv = torch.ones(32, spec.channels, dtype=spec.dtype, device=device)
    qkv[21] = torch.nan
    rates = torch.ones(32, 1, device=device)
    inputs = DeltaNetInputs(qkv, qkv[:4], -rates / 100, rates)
    batch = Batch.of([Segment([0, 1], 0, [0] * 32)])
    actual = TritonRecurrence.for_batch(cache, batch)(0, inputs)
    # Equal keys at a rate of 1 are also the hardest case for the chunk's inverse.
    expected = TorchRecurrence(cache, batch)(0, inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0, equal_nan=True)
    assert actual.isnan().any(2).flatten().tolist() == [False] * 21 + [True] * 11


@pytest.mark.slow
async def test_a_hybrid_drafts_chains_for_itself_and_all_are_accepted(device, zoo):
    folder = zoo.model("qwen3_5_text", **ONE_DELTA_NET)
    sizes = {"cache_size": 1 << 20, "max_batch_rows": 9, "max_running": 1, "stall_timeout": 120}
    devices = {"device": str(device), "draft_device": str(device), "require_fast_paths": True}
    async with serve(folder, folder, max_branches=1, **sizes, **devices, **EXACT_DRAFT) as services:
        if device.type == "cpu":
            take_turns(services.verifier.engine.runner, services.draft.drafter.model.runner)
        options = {"max_tokens": 9, "max_draft_tokens": 3, "seed": 0, **SAMPLED}
        reply = await services.client.generate(text(5), **options)
    assert_is_stock(Oracle(folder), text(5), reply.token_ids, 9, seed=0)
    assert reply.finish.accepted_tokens == reply.finish.drafted_tokens == 6


def test_kernels_that_fail_their_check_give_way_to_torch(device, zoo, monkeypatch, caplog):
    # Every sequence then reads the first one's rows and records.
    monkeypatch.setattr(metadata, "starts_of", lambda sizes: sizes * 0)
    folder = zoo.model("qwen3_5_text", **ONE_DELTA_NET)
    bench = bench_on(device, folder)
    off = {name for name, is_on in bench.target.runner.fast_paths.items() if not is_on}
    assert off >= {"delta_net", "attention", "graphs"}
    assert "FAST PATH OFF: delta_net" in caplog.text
    run = bench.generate(text(5), max_tokens=3, seed=0, **SAMPLED)
    assert_is_stock(Oracle(folder), text(5), run.output, 3, seed=0)
