"""Acceptance is reported for each source of guesses."""

from draftwire.v1 import verifier_pb2 as pb
from draftwire_speculation.forest import Source
from tests.support.bench import Bench, wrong
from tests.support.services import serve
from tests.support.tiny import PROMPT, text_of

OPTIONS = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "max_tokens": 30}


def by_source(finish):
    usage = {each.source: (each.drafted_tokens, each.accepted_tokens) for each in finish.sources}
    totals = [sum(counts[column] for counts in usage.values()) for column in (0, 1)]
    assert totals == [finish.drafted_tokens, finish.accepted_tokens]
    return usage


def test_the_engines_sources_are_the_protocols():
    named = {name.removeprefix("GUESS_SOURCE_"): value for name, value in pb.GuessSource.items()}
    named["OTHER"] = named.pop("UNSPECIFIED")
    assert named == Source.__members__


def test_a_verdict_names_the_source_of_each_guess(target, oracle):
    truth = oracle.generate(PROMPT, 4, temperature=0, ignore_eos=True)
    bench = Bench(target)
    run = bench.submit(PROMPT, temperature=0, ignore_eos=True, max_tokens=9)
    window = pb.Window(
        position=len(PROMPT),
        token_ids=[wrong(truth[0]), *truth],
        parents=[-1, -1, 1, 2, 3],
        # A drafter cannot speak for the head, and may know of sources that this verifier does not.
        sources=[Source.LOOKUP, Source.GRAMMAR, Source.HEAD, 99, Source.HISTORY],
    )
    bench.offer(run, window)
    bench.step()
    (verdict,) = run.verdicts
    accepted = [Source.GRAMMAR, Source.OTHER, Source.OTHER, Source.HISTORY]
    assert list(verdict.accepted_sources) == accepted
    assert list(verdict.verified_sources) == [Source.LOOKUP, *accepted]


async def test_a_reply_splits_its_guesses_by_source(pair, target):
    plain = await pair.client.generate(PROMPT, max_draft_tokens=0, **OPTIONS)
    assert by_source(plain.finish) == {}
    drafted = await pair.client.generate(PROMPT, max_draft_tokens=4, **OPTIONS)
    assert by_source(drafted.finish)["draft_model"][1] > 5

    async with serve(target) as services:
        prediction = text_of(plain.token_ids)
        reply = await services.client.generate(
            PROMPT, max_draft_tokens=4, prediction=prediction, **OPTIONS
        )
    usage = by_source(reply.finish)
    assert usage.keys() <= {"prediction", "lookup"}
    assert usage["prediction"][1] > 10
