"""A verifier with a head, behind a draft service."""

import pytest

from draftwire.v1.verifier_pb2 import GetModelInfoRequest
from draftwire_cli.pair import free_address
from draftwire_engine.errors import StartupError
from draftwire_verifier import rank
from draftwire_verifier.loading import load_target
from tests.heads import agreeing
from tests.heads.checkpoints import FIXTURES
from tests.services.test_sources import by_source
from tests.support.cluster import Cluster, disturbed
from tests.support.oracle import Oracle
from tests.support.services import running_verifier, serve, verifier_config

SAMPLED = {"temperature": 1, "seed": 5, "ignore_eos": True}
PROMPT = agreeing.prompt(key=1)


@pytest.mark.parametrize("lookup", [True, False])
async def test_one_seed_gives_one_text_with_a_head_at_any_window(agreeing_pair, lookup):
    target, head = agreeing_pair
    truth = Oracle(target).generate(PROMPT, 61, **SAMPLED)
    async with serve(target, draft_head=head, lookup=lookup) as services:
        info = await services.verifier_stub.GetModelInfo(GetModelInfoRequest())
        replies = {
            size: await services.client.generate(
                PROMPT, max_tokens=61, max_draft_tokens=size, **SAMPLED
            )
            for size in (0, 3, None)
        }
    assert info.draft_head == head
    assert all(reply.token_ids == truth for reply in replies.values())
    assert by_source(replies[0].finish) == {}
    assert by_source(replies[3].finish).keys() == {"head", "lookup"} - {"" if lookup else "lookup"}
    assert replies[3].finish.accepted_tokens >= 40


async def test_a_stream_fails_over_from_a_verifier_with_no_head_to_one_with_a_head(agreeing_pair):
    target, head = agreeing_pair
    async with Cluster(target) as cluster:
        first = await cluster.verifier(pass_seconds=0.05)
        spare = free_address()
        draft = await cluster.draft(
            verifier_address=f"{first.network.address},{spare}", lookup=False
        )
        client = await cluster.client(draft)

        async def replace_the_verifier():
            await first.stop()
            config = verifier_config(target, draft_head=head, listen=spare)
            await cluster.enter_async_context(running_verifier(config))

        stream = client.stream(PROMPT, max_tokens=200, **SAMPLED)
        reply = await disturbed(stream, replace_the_verifier)
    assert reply.token_ids[:80] == Oracle(target).generate(PROMPT, 80, **SAMPLED)
    assert reply.finish.failovers == 1
    assert by_source(reply.finish)["head"][1] > 0


async def test_the_speculation_file_switches_the_head_off_too(agreeing_pair, tmp_path):
    target, head = agreeing_pair
    switch = tmp_path / "speculation"
    switch.write_text("off")
    async with serve(target, draft_head=head, speculation_file=str(switch)) as services:
        reply = await services.client.generate(PROMPT, max_tokens=9, max_draft_tokens=3, **SAMPLED)
    assert (reply.finish.drafted_tokens, reply.finish.fallback) == (0, "switched_off")


def test_a_head_that_does_not_fit_is_refused_before_the_target_loads(target, monkeypatch):
    monkeypatch.setattr(rank, "load_model", pytest.fail)
    with pytest.raises(StartupError, match="it is for a target whose vocab_size is 64"):
        load_target(verifier_config(target, draft_head=str(FIXTURES / "dflash")))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"draft_head_taps": "2,4"}, "--draft-head-taps needs --draft-head"),
        (
            {"draft_head": "mtp", "draft_head_revision": "main"},
            "does not apply to --draft-head mtp",
        ),
        ({"draft_head": "a/b", "draft_head_taps": "2;4"}, "such as 2,16,29"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(target, settings, problem):
    with pytest.raises(StartupError, match=problem):
        verifier_config(target, **settings)
