"""The benchmark's own logic. Nothing here is timed."""

from benchmarks.figures import against_plain
from benchmarks.proxy import Proxy
from benchmarks.timing import interleave
from draftwire import AsyncClient
from draftwire.v1.generation_pb2 import GenerationFinish
from draftwire_cli.evaluate.measure import Timing
from tests.support.tiny import PROMPT


def timing(output, seconds):
    return Timing(
        5, [output], 0, 10, 10 + seconds, len(output) - 1, [GenerationFinish(target_passes=2)]
    )


def test_rates_count_from_the_first_token_and_a_different_output_shows():
    figures = against_plain(
        {
            "plain": [timing([1, 2, 3], 2)],
            "fast": [timing([1, 2, 3], 1)],
            "wrong": [timing([1, 2, 4], 1)],
        }
    )
    assert (figures["plain: tokens/s"], figures["fast / plain"]) == (1, 2)
    assert (figures["fast: ids equal plain"], figures["wrong: ids equal plain"]) == (True, False)


def test_sides_take_turns_in_a_rotating_order():
    order = []
    interleave(
        {name: lambda item, name=name: order.append(f"{name}{item}") for name in "ab"}, [1, 2]
    )
    assert order == ["a1", "b1", "b2", "a2"]


async def test_the_delaying_proxy_carries_a_generation(pair, oracle):
    with Proxy(pair.draft.address, 0.02) as far:
        async with AsyncClient(far.address) as client:
            reply = await client.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)
    assert reply.token_ids == oracle.generate(PROMPT, 8, temperature=0, ignore_eos=True)
