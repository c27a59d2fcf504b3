"""Delta nets and freed windows on the GPU path."""

import pytest
import torch

from draftwire_engine.cache.states import StateSpec
from draftwire_engine.delta_net import metadata
from draftwire_engine.delta_net.checks import check_delta_net
from tests.gpu.test_engine import bench_on
from tests.hybrid.test_delta_nets import cached_tokens, text
from tests.services.test_families import SAMPLED, assert_is_stock
from tests.support.bench import second_siblings
from tests.support.devices import reads_back
from tests.support.oracle import Oracle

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
        StateSpec((0,), 1, 1, 16, 40, 2, torch.bfloat16),
    ],
    ids=["grouped heads", "two tiles"],
)
def test_the_kernels_equal_the_reference(device, spec):
    from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

    check_delta_net(TritonRecurrence.for_batch, spec, device)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_5_text", ONE_DELTA_NET), ("gemma3_text", {})]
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
