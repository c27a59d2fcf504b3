"""Draft heads on the GPU path: Triton attention, replayed passes, and two ranks."""

import pytest
import torch

from draftwire_cli.pair import Service, free_address
from draftwire_engine.heads import loader as head_loader
from draftwire_engine.loading import loader
from tests.heads import agreeing
from tests.heads.checkpoints import FIXTURES, with_mtp
from tests.heads.test_acceptance import LEAST_TOKENS_A_PASS, SAMPLED, tokens_a_pass
from tests.heads.test_models import (
    INPUTS,
    assert_equals_fixture,
    found,
    runner_for,
    stepped_logits,
)
from tests.support.bench import Bench
from tests.support.cluster import Cluster
from tests.support.oracle import Oracle
from tests.support.services import verifier_config


@pytest.fixture(autouse=True)
def same_runtime_as_the_target(monkeypatch):
    monkeypatch.setattr(head_loader, "runtime_for", lambda device: loader.runtime_for(device))


@pytest.mark.parametrize(
    "name", ["eagle3", "dflash", pytest.param("dflash_speculators", marks=pytest.mark.slow)]
)
def test_a_head_on_triton_equals_its_authors_implementation(device, name):
    """EAGLE-3 replays its steps from graphs. The blocks have causal layers and others."""
    assert_equals_fixture(runner_for(found(FIXTURES / name), "triton", device), name)


@pytest.mark.slow
def test_mtp_with_latent_attention_on_triton_equals_torch(device, zoo, tmp_path):
    checkpoint = found("mtp", with_mtp(zoo, tmp_path / "target", "deepseek_v3"))
    states = INPUTS["hidden_states"][:, : checkpoint.target_config.hidden_size]
    actual = stepped_logits(runner_for(checkpoint, "triton", device), states.to(device))
    expected = stepped_logits(runner_for(checkpoint, "torch"), states)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.slow
def test_a_head_is_accepted_when_both_models_replay_graphs(device, zoo, tmp_path):
    target, head = agreeing.build(zoo, tmp_path)
    bench = Bench(target, draft_head=head, device=str(device), max_batch_rows=48, max_running=2)
    fast_paths = bench.target.runner.fast_paths
    assert [fast_paths[name] for name in ("graphs", "head_attention", "head_graphs")] == [True] * 3
    shared = bench.target.runner.model.shared_weights["embed_tokens.weight"]
    assert bench.target.head.module.head.embed_tokens.weight.data_ptr() == shared.data_ptr()
    run = bench.generate(agreeing.prompt(1), max_tokens=9, max_draft_tokens=3, temperature=0)
    assert run.output == Oracle(target).generate(agreeing.prompt(1), 9, temperature=0)
    assert tokens_a_pass(run) > 2.5


@pytest.mark.slow
async def test_a_head_on_rank_0_is_accepted_under_tensor_parallelism(zoo, tmp_path):
    target, head = agreeing.build(zoo, tmp_path)
    config = verifier_config(target, draft_head=head, tensor_parallel=2, listen=free_address())
    with Service(config, "error") as service:
        service.wait_ready()
        async with Cluster(target) as cluster:
            client = await cluster.client(
                await cluster.draft(verifier_address=service.address, lookup=False)
            )
            reply = await client.generate(
                agreeing.prompt(0), max_tokens=161, max_draft_tokens=3, **SAMPLED
            )
    assert reply.token_ids == Oracle(target).generate(agreeing.prompt(0), 161, **SAMPLED)
    assert 160 / (reply.finish.target_passes - 1) >= LEAST_TOKENS_A_PASS
