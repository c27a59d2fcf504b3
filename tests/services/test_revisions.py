"""A request's newer options survive a failover, and an older service never ignores them."""

import grpc
import pytest

from draftwire.errors import RequestError
from draftwire.revisions import _ADDED_IN
from draftwire.v1 import generation_pb2
from draftwire_draft.generation import generation as draft_generation
from draftwire_verifier.api import generation as verifier_generation
from tests.support.cluster import disturbed, essence, failure_of
from tests.support.tiny import PROMPT

OPTIONS = {"seed": 4, "max_tokens": 60, "ignore_eos": True}


def test_every_listed_field_exists():
    for name in _ADDED_IN:
        assert generation_pb2.DESCRIPTOR.pool.FindFieldByName(name)


async def test_newer_options_are_exact_across_a_failover(cluster, pair, good_draft):
    options = {**OPTIONS, "truncate_prompt_tokens": 5, "priority": -1, "skip_special_tokens": False}
    words = []
    for place in (slice(5, 7), slice(30, 33), slice(40, 41)):
        words.append((await pair.client.generate(PROMPT, bad_words=words, **options)).text[place])
    options["bad_words"] = words
    truth = await pair.client.generate(PROMPT, max_draft_tokens=0, **options)
    assert not any(word in truth.text for word in words)

    verifiers = [await cluster.verifier() for _ in range(2)]
    client = await cluster.client(await cluster.draft(*verifiers, model=good_draft))

    async def strike():
        await next(verifier for verifier in verifiers if verifier.busy).stop()

    reply = await disturbed(client.stream(PROMPT, max_draft_tokens=2, **options), strike, after=4)
    assert essence(reply) == essence(truth)
    assert reply.finish.failovers == 1


async def test_an_older_verifier_is_refused_only_what_it_would_ignore(pair, monkeypatch):
    monkeypatch.setattr(verifier_generation, "REVISION", 0)
    for field, value in (("bad_words", ["ab"]), ("priority", 1)):
        failure = await failure_of(pair.client.generate(PROMPT, **{field: value}))
        assert failure.code() == grpc.StatusCode.UNIMPLEMENTED
        assert failure.details() == f"{field}: the verifier is too old for it"
    own_options = {"truncate_prompt_tokens": 3, "include_stop_str_in_output": True}
    assert (await pair.client.generate(PROMPT, max_tokens=1, **own_options)).token_ids


async def test_the_client_notices_an_older_draft_service(pair, monkeypatch):
    monkeypatch.setattr(draft_generation, "REVISION", 0)
    with pytest.raises(RequestError, match="include_stop_str_in_output: the draft service is too"):
        await pair.client.generate(PROMPT, include_stop_str_in_output=True)
    assert (await pair.client.generate(PROMPT, max_tokens=1, logit_bias={5: 1})).token_ids
