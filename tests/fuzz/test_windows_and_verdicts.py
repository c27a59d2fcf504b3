"""Neither service is harmed by what the other sends: a message is refused, or it is sound."""

import asyncio
import math
from contextlib import suppress
from unittest import mock

import grpc
import numpy as np
import pytest

from draftwire.v1 import verifier_pb2 as pb
from draftwire_draft.generation.verify_call import BatchCall
from draftwire_serving import wire
from draftwire_speculation.pricing import PRICED_GUESSES
from tests.fuzz.cases import CASES, generators
from tests.support.bench import chain
from tests.support.services import eventually, serve
from tests.support.tiny import PROMPT, VOCABULARY
from tests.verifier.test_verify_batch import AT, GREEDY, LENGTH, calling, start, windows

pytestmark = pytest.mark.fuzz

INTEGERS = [0, 1, 2, 3, 33, 257, 258, VOCABULARY, -1, -2, 2**31 - 1, -(2**31), 2**32 - 1, 2**64 - 1]
FLOATS = [0.0, 0.5, -1.0, 1e-30, 1e30, math.inf, -math.inf, math.nan]
OUTLOOK = pb.Outlook(
    pass_seconds=[0.1] * (PRICED_GUESSES + 1), tokens_per_second=10, running_requests=1
)


def odd_value(rng, field):
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type == field.TYPE_BOOL:
        return rng.random() < 0.5
    return "a" if field.type == field.TYPE_STRING else rng.choice(INTEGERS)


def bend(rng, message):
    """Changes one value somewhere in a message, or the length of one list."""
    is_set = [field for field, _ in message.ListFields()]
    field = rng.choice([*message.DESCRIPTOR.fields, *is_set * 4])
    value = getattr(message, field.name)
    try:
        if field.message_type and not field.is_repeated:
            bend(rng, value)
        elif field.message_type:
            if value and not field.message_type.GetOptions().map_entry:
                bend(rng, rng.choice(value))
        elif not field.is_repeated:
            setattr(message, field.name, odd_value(rng, field))
        elif not value or rng.random() < 0.15:
            value.append(odd_value(rng, field))
        elif rng.random() < 0.15:
            value.pop()
        else:
            value[rng.randrange(len(value))] = odd_value(rng, field)
    except (TypeError, ValueError):
        pass  # The field's type cannot hold that value.


def bent(rng, message):
    for _ in range(rng.randint(1, 3)):
        bend(rng, message)
    return message


@pytest.fixture(scope="module")
async def services(target, good_draft):
    async with serve(target, good_draft, max_wait=0.01, stall_timeout=5) as running:
        yield running


@pytest.fixture(scope="module")
def truth(oracle):
    return oracle.generate(PROMPT, LENGTH, **GREEDY)


async def test_any_batch_message_is_refused_or_changes_no_output(services, truth):
    engine = services.verifier.engine
    codes = set()
    for seed, rng in generators(CASES // 4):
        trees = {1: chain(truth[1:5]), 2: chain(truth[1:3])}
        message = bent(rng, pb.VerifyBatchRequest(starts=[start(3)], windows=windows(trees)))
        async with calling(services.verifier) as caller:
            await caller.open(start(1), start(2))
            await caller.call.write(message)
            with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError):
                await caller.finish()
            codes.add((await caller.call.code()).name)
        assert "INTERNAL" not in caller.codes.values(), seed
        for number in trees:
            output = caller.outputs[number]
            assert output == (truth if number in caller.finished else truth[: len(output)]), seed
    assert codes == {"OK", "INVALID_ARGUMENT"}
    allocator = engine.scheduler.tables.allocator
    await eventually(lambda: allocator.available == allocator.block_count)


def assert_sound(verdicts, outlook):
    """What the drafter's kernels take for granted."""
    count = len(verdicts.request_ids)
    assert len(set(verdicts.request_ids)) == count
    columns = [column for column in vars(verdicts).values() if isinstance(column, np.ndarray)]
    assert all(len(column) == count for column in columns)
    for row, token_ids in enumerate(verdicts.committed()):
        assert len(token_ids) == verdicts.num_tokens[row] >= verdicts.num_accepted[row] >= 0
        assert token_ids or verdicts.finish_reasons[row]
        assert all(0 <= token_id < VOCABULARY for token_id in token_ids)
    assert len(outlook.step_seconds) == PRICED_GUESSES + 1
    numbers = [*outlook.step_seconds, outlook.tokens_per_second, verdicts.pass_seconds]
    assert all(0 <= number < math.inf for number in numbers)
    assert outlook.running_requests >= 1


def test_any_verdict_is_refused_or_sound():
    def verdict():
        logprobs = [{"token_id": 5, "top": [{"token_id": 6}]}] * 2
        return pb.Verdict(
            position=AT,
            accepted_token_ids=[5],
            correction_token_id=5,
            logprobs=logprobs,
            outlook=OUTLOOK,
        )

    outcomes = set()
    for seed, rng in generators(20 * CASES):
        if seed % 2:
            batch = wire.verdict_as_batch(bent(rng, verdict()), 1)
        else:
            batch = wire.verdict_as_batch(verdict(), 1)
            batch.MergeFrom(wire.verdict_as_batch(verdict(), 2))
            batch.outlook.CopyFrom(OUTLOOK)
            bent(rng, batch)
        try:
            verdicts = wire.read_verdicts(batch, VOCABULARY)
            outlook = wire.read_outlook(batch.outlook)
        except wire.MalformedMessageError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert_sound(verdicts, outlook)
        if verdicts.logprobs:
            assert len(verdicts.logprobs.by_token(verdicts.num_tokens)) == len(batch.ids), seed
    assert outcomes == {"read", "refused"}


async def test_a_bent_verdict_ends_at_most_its_call_and_never_reaches_the_drafter(
    services, truth, caplog
):
    drafter = services.draft.drafter
    options = {"max_tokens": LENGTH, "max_draft_tokens": 2, "top_logprobs": 1, **GREEDY}
    to_bend = []

    def bend_once(call, response):
        if to_bend and response.verdicts.ids:
            bent(to_bend.pop(), response.verdicts)
        return response

    with (
        mock.patch.object(BatchCall, "_as_batch", bend_once),
        mock.patch.object(drafter, "report", wraps=drafter.report) as report,
    ):
        for _, rng in generators(CASES // 4):
            to_bend.append(rng)
            # A verdict that is sound but false can leave a generation waiting for its end.
            replies = (services.client.generate(PROMPT, timeout=0.5, **options) for _ in range(2))
            await asyncio.gather(*replies, return_exceptions=True)
    for call in report.call_args_list:
        assert_sound(*call.args)
    assert "the verifier broke the protocol" in caplog.text
    assert "Traceback" not in caplog.text
    await eventually(lambda: not drafter.num_streams)
    reply = await services.client.generate(PROMPT, **options)
    assert (reply.token_ids, reply.finish.fallback) == (truth, "")
