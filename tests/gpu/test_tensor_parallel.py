"""Two ranks, on gloo and on RCCL or NCCL, as real processes."""

import asyncio
from contextlib import contextmanager

import psutil
import pytest
import torch

from draftwire_cli.evaluate.sides import scrape
from draftwire_cli.pair import Service, free_address
from draftwire_engine.errors import StartupError
from draftwire_verifier.loading import load_target
from tests.support.cluster import Cluster, disturbed
from tests.support.devices import real_gpu
from tests.support.services import eventually, verifier_config
from tests.support.tiny import PROMPT

OPTIONS = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


@contextmanager
def two_ranks(target, device="cpu"):
    addresses = {"listen": free_address(), "metrics_listen": free_address()}
    sizes = {"cache_size": 6 * 4096, "max_batch_rows": 64}
    config = verifier_config(
        target,
        device=device,
        tensor_parallel=2,
        require_fast_paths=device == "cuda",
        **addresses,
        **sizes,
    )
    with Service(config, "error") as service:
        service.wait_ready()
        (engine,) = psutil.Process(service.process.pid).children()
        (follower,) = engine.children()
        yield service, follower


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_two_ranks_give_the_ids_of_one_and_a_dead_rank_takes_the_replica_down(
    target, good_draft, oracle, device
):
    if torch.cuda.device_count() < 2 if device == "cuda" else torch.cuda.is_available():
        pytest.skip("it needs two GPUs, or none")
    if device == "cuda":
        real_gpu()
    spare = free_address()
    with two_ranks(target, device) as (service, follower):
        info = service.model_info()
        assert (info.runtime.tensor_parallel, info.cache_tokens) == (2, 96)  # half of each block
        async with Cluster(target) as cluster:
            draft = await cluster.draft(
                verifier_address=f"{service.address},{spare}", model=good_draft
            )
            client = await cluster.client(draft)
            cancelled = client.stream(PROMPT, max_draft_tokens=6, **OPTIONS)
            for _ in range(3):
                await anext(cancelled)
            replies = asyncio.gather(
                *(
                    client.generate(PROMPT, max_tokens=60, max_draft_tokens=6, seed=s, **OPTIONS)
                    for s in range(3)
                )
            )
            await cancelled.aclose()
            truths = [oracle.generate(PROMPT, 60, seed=seed, **OPTIONS) for seed in range(3)]
            assert [reply.token_ids for reply in await replies] == truths
            metrics = scrape(service.config.metrics_listen)
            assert (
                min(
                    metrics["draftwire_preemptions_total"],
                    metrics["draftwire_spec_accepted_tokens_total"],
                )
                > 0
            )
            await eventually(
                lambda: scrape(service.config.metrics_listen)["draftwire_kv_cache_usage"] == 0
            )

            async def kill_a_rank():
                follower.kill()
                await cluster.verifier(listen=spare)

            responses = client.stream(PROMPT, max_tokens=60, max_draft_tokens=1, seed=0, **OPTIONS)
            reply = await disturbed(responses, kill_a_rank, after=2)
            assert (reply.token_ids, reply.finish.failovers) == (truths[0], 1)
        assert service.process.wait(30) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="ranks on the CPU need the GPUs hidden")
@pytest.mark.slow
def test_no_rank_outlives_a_killed_service(zoo):
    with two_ranks(zoo.model("qwen3", tie_word_embeddings=True)) as (service, follower):
        service.process.kill()
        _, alive = psutil.wait_procs([follower], timeout=30)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.skipif(torch.cuda.is_available(), reason="ranks on the CPU need the GPUs hidden")
@pytest.mark.parametrize(
    ("family", "reason"),
    [("llama", "does not divide its 2 key heads"), ("gpt2", "no tensor-parallel plan")],
)
def test_a_model_that_cannot_be_sharded_is_refused(zoo, family, reason):
    with pytest.raises(StartupError, match=reason):
        load_target(verifier_config(zoo.model(family), tensor_parallel=3))
