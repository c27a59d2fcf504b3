"""Whole models on the GPU path: Triton attention, replayed passes, and the extension."""

import numpy as np
import pytest
import torch

from draftwire_engine import budget
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from tests.engine.test_models import IDS, paged_logits
from tests.support.bench import Bench, right_for, second_siblings
from tests.support.devices import reads_back, take_turns
from tests.support.oracle import Oracle
from tests.support.services import serve
from tests.support.tiny import PROMPT

SAMPLED = {
    "seed": 2,
    "temperature": 0.9,
    "top_k": 30,
    "top_p": 0.9,
    "frequency_penalty": 0.3,
    "ignore_eos": True,
}
RECENT_ATTENTION = ["deepseek_v3", "gemma4_text", "llama4_text"]
ALL_ON = {
    "norms": True,
    "attention": True,
    "moves": True,
    "graphs": True,
    "acceptance": True,
    "fused": True,
}


def bench_on(device, target, **settings):
    return Bench(
        target, device=str(device), cache_size=1 << 20, max_batch_rows=16, max_running=4, **settings
    )


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_replayed_and_eager_passes_equal_stock(device, zoo, family, caplog):
    """Passes of 9 and 11 rows are padded and replayed. On the CPU, those of 14 and 23 are too large."""
    folder = zoo.model(family)
    model = load_model(Checkpoint.find(folder), device)
    logits = paged_logits(model).cpu()
    assert (model.kernels, "FAST PATH OFF" in caplog.text) == ("triton", False)
    torch.testing.assert_close(logits, Oracle(folder).logits(IDS), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in RECENT_ATTENTION),
    ],
)
def test_a_recent_familys_generation_with_trees_equals_stock(device, zoo, family):
    """Between them they have sinks, a latent, heads that differ by layer, shared caches and chunks."""
    folder = zoo.model(family)
    bench = bench_on(device, folder, graphs=False)
    assert bench.target.runner.fast_paths["attention"]
    truth = Oracle(folder).generate(PROMPT, 12, **SAMPLED)
    run = bench.generate(PROMPT, second_siblings(truth, 2), max_tokens=12, **SAMPLED)
    assert (run.output, len(run.verdicts) < 12) == (truth, True)


def test_a_step_reads_back_once(device, target, oracle):
    bench = bench_on(device, target)
    assert bench.target.runner.fast_paths == ALL_ON
    truths = [
        oracle.generate(PROMPT, 8, **SAMPLED),
        oracle.generate(PROMPT[:4], 8, temperature=0, ignore_eos=True),
    ]
    runs = [
        bench.submit(
            PROMPT, second_siblings(truths[0], 2), max_tokens=8, top_logprobs=2, **SAMPLED
        ),
        bench.submit(
            PROMPT[:4], right_for(truths[1], 1, 2), max_tokens=8, temperature=0, ignore_eos=True
        ),
    ]
    while not all(run.done for run in runs):
        with reads_back() as reads:
            bench.step()
        assert len(reads) == 1, reads
    assert [run.output for run in runs] == truths
    expected = oracle.logits(PROMPT + truths[0][:-1])[len(PROMPT) - 1 :].log_softmax(-1)[
        range(8), truths[0]
    ]
    logprobs = [entry.logprob for verdict in runs[0].verdicts for entry in verdict.logprobs]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


async def test_a_whole_generation_drafted_and_verified_on_it_equals_stock(
    device, target, good_draft, oracle
):
    sizes = {"cache_size": 1 << 20, "max_batch_rows": 9, "max_running": 1, "stall_timeout": 120}
    devices = {"device": str(device), "draft_device": str(device), "require_fast_paths": True}
    async with serve(target, good_draft, **sizes, **devices) as services:
        if device.type == "cpu":
            take_turns(services.verifier.engine.runner, services.draft.drafter.model.runner)
        reply = await services.client.generate(PROMPT, max_tokens=12, max_draft_tokens=3, **SAMPLED)
    assert reply.token_ids == oracle.generate(PROMPT, 12, **SAMPLED)
    assert (reply.finish.accepted_tokens > 0, reply.finish.fallback) == (True, "")


@pytest.mark.parametrize(
    ("broken", "off"), [("attention", ["attention", "graphs"]), ("graphs", ["graphs"])]
)
def test_a_fast_path_that_fails_its_check_is_turned_off_loudly_or_is_fatal(
    device, zoo, monkeypatch, caplog, broken, off
):
    from draftwire_engine.gpu import metadata

    if broken == "attention":  # every node sees its siblings
        monkeypatch.setattr(
            metadata, "tree_spans", lambda parents: np.tile((0, 1), (len(parents), 1))
        )
        folder = zoo.model()
    else:  # its model code reads the positions on the host
        folder = zoo.model(
            rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        )
    bench = bench_on(device, folder, fuse=False)
    runner = bench.target.runner
    assert sorted(name for name, is_on in runner.fast_paths.items() if not is_on) == off
    assert f"FAST PATH OFF: {broken}" in caplog.text
    assert bench.generate(PROMPT, max_tokens=3, **SAMPLED).output == Oracle(folder).generate(
        PROMPT, 3, **SAMPLED
    )
    with pytest.raises(StartupError, match=f"these are off: {', '.join(off)}"):
        runner.require_fast_paths()


def test_the_cache_takes_what_a_fraction_leaves_and_no_more_than_is_free():
    gib = 1 << 30
    assert budget.cache_bytes(0.75, 192 * gib, 60 * gib, 131 * gib, 2 * gib) == 8 * gib
    assert budget.cache_bytes(0.75, 192 * gib, 7 * gib, 131 * gib, 2 * gib) == 3 * gib
    with pytest.raises(
        StartupError, match=r"0\.5 of 192\.0 GiB leaves no cache: the weights take 131\.0"
    ):
        budget.cache_bytes(0.5, 192 * gib, 60 * gib, 131 * gib, 2 * gib)


def test_the_gpu_benchmark_measures_every_figure(device):
    from benchmarks.gpu import measure

    tiny = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    figures = measure(
        tiny | {"num_attention_heads": 2, "num_key_value_heads": 1}, device, torch.float32, 1
    )
    assert {"acceptance in torch / acceptance", "bound / pass of 1", "bound / pass of 8"} <= set(
        figures
    )
    assert min(figures.values()) > 0
