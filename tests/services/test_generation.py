"""GenerationService from a client's side, over real sockets."""

import asyncio

import numpy as np
import pytest
from scipy.stats import chisquare

from draftwire import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Client, Reply, Resume
from draftwire_engine.errors import StartupError
from tests.support import tiny
from tests.support.oracle import Oracle, distribution
from tests.support.passes import fail_passes, observe_passes
from tests.support.services import serve
from tests.support.tiny import EOS, FAMILIES, PROMPT, TOKENS, text_of

GREEDY = {"temperature": 0, "ignore_eos": True}
FILTERED = {
    **{"temperature": 1, "seed": 7, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "ignore_eos": True},
    **{"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.2},
}
EXACT_CHAINS = {
    "draft_quantization": "none",
    "max_branches": 1,
    "lookup": False,
    "draft_ahead": "off",
}


@pytest.mark.parametrize("options", [GREEDY, FILTERED])
async def test_one_seed_gives_one_text_at_any_window_alone_or_in_a_batch(pair, oracle, options):
    truth = oracle.generate(PROMPT, 50, **options)
    windows = (0, 1, 4, 8, 40, None)
    calls = [
        pair.client.generate(PROMPT, max_tokens=50, max_draft_tokens=size, **options)
        for size in windows * 2
    ]
    replies = [await call for call in calls[:6]] + await asyncio.gather(*calls[6:])
    for size, reply in zip(windows * 2, replies, strict=True):
        finish = reply.finish
        assert (reply.token_ids, reply.text, finish.reason) == (
            truth,
            text_of(truth),
            FINISH_REASON_LENGTH,
        )
        assert finish.target_passes + finish.accepted_tokens == finish.output_tokens == 50
        if size is not None:
            assert finish.drafted_tokens <= size * finish.target_passes
            assert (finish.accepted_tokens > 10) == (size > 0)


@pytest.mark.parametrize("draft", ["none", "hostile", "ahead", "cramped"])
async def test_no_draft_changes_the_text_even_through_preemption(
    zoo, target, good_draft, oracle, draft
):
    model = {"none": None, "hostile": zoo.model("gpt2", seed=5)}.get(draft, good_draft)
    settings = {"ahead": {"draft_ahead": "on"}, "cramped": {"draft_cache_size": 4 * 8192}}.get(
        draft, {}
    )
    async with serve(target, model, cache_size=8 * 8192, **settings) as services:
        options = [FILTERED | {"seed": seed} for seed in range(5)]
        replies = await asyncio.gather(
            *(
                services.client.generate(PROMPT, max_tokens=70, max_draft_tokens=5, **seeded)
                for seeded in options
            )
        )
        assert services.verifier.engine.sequences.preemptions.any()
    assert {reply.finish.fallback for reply in replies} == {""}
    assert sum(reply.finish.drafted_tokens for reply in replies) > 0
    assert [reply.token_ids for reply in replies] == [
        oracle.generate(PROMPT, 70, **seeded) for seeded in options
    ]


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_equals_stock_as_target_and_as_draft(zoo, family):
    """A model that guesses for itself is always right, unless its cache or its noise is stale."""
    folder = zoo.model(family)
    async with serve(folder, folder, fuse=False, **EXACT_CHAINS) as services:
        for options in (GREEDY, FILTERED):
            reply = await services.client.generate(
                PROMPT, max_tokens=201, max_draft_tokens=4, **options
            )
            assert reply.token_ids[:40] == Oracle(folder).generate(PROMPT, 40, **options)
            assert (reply.finish.accepted_tokens, reply.finish.drafted_tokens) == (160, 160)


async def test_a_tree_accepts_more_than_a_chain_of_its_size(pair, zoo, target):
    async def passes(**settings):
        async with serve(target, zoo.model(noise=0.25), lookup=False, **settings) as services:
            reply = await services.client.generate(
                PROMPT, max_tokens=300, max_draft_tokens=8, **FILTERED
            )
        return reply.finish.target_passes

    assert await passes() < 0.9 * await passes(max_branches=1)


async def test_sampled_replies_follow_the_targets_distribution(pair, oracle):
    options = {"temperature": 1.2, "top_k": 3, "presence_penalty": 0.5}
    expected = {(): 1.0}
    for _ in range(3):
        longer = {}
        for output, probability in expected.items():
            mass = np.exp(
                distribution(oracle.logits([*PROMPT, *output])[-1], PROMPT, list(output), **options)
            )
            longer |= {
                (*output, int(t)): probability * mass[t] / mass.sum() for t in np.flatnonzero(mass)
            }
        expected = longer
    replies = []
    for seed in range(20):
        calls = (
            pair.client.generate(
                PROMPT,
                max_tokens=3,
                max_draft_tokens=2,
                ignore_eos=True,
                seed=seed,
                choice=choice,
                **options,
            )
            for choice in range(50)
        )
        replies += await asyncio.gather(*calls)
    outputs = [tuple(reply.token_ids) for reply in replies]
    assert sum(reply.finish.accepted_tokens for reply in replies) > 300
    assert (
        chisquare(
            [outputs.count(output) for output in expected], [1000 * p for p in expected.values()]
        ).pvalue
        > 0.01
    )


async def test_the_first_response_repeats_the_request(pair):
    messages = [{"role": "user", "content": "Hi"}]
    responses = [response async for response in pair.client.stream(messages, max_tokens=9)]
    start = responses[0].start
    assert start.prompt_token_ids == tiny.tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert (start.sampling.temperature, start.sampling.top_k, start.sampling.seed) == (
        1,
        0,
        start.seed,
    )
    assert 0 < start.seed < 2**53
    assert [r.HasField("start") for r in responses] == [
        r.HasField("finish") for r in reversed(responses)
    ]
    again = await pair.client.generate(list(start.prompt_token_ids), max_tokens=9, seed=start.seed)
    assert again.token_ids == Reply.join(responses).token_ids
    assert (await pair.client.generate(messages, max_tokens=1)).start.seed != start.seed


async def test_eos_is_in_the_ids_and_not_in_the_text(pair):
    reply = await pair.client.generate(
        "abc", temperature=0, min_tokens=5, logit_bias={EOS: 100}, max_draft_tokens=8
    )
    assert (len(reply.token_ids), reply.token_ids[-1], reply.finish.reason) == (
        6,
        EOS,
        FINISH_REASON_STOP,
    )
    assert reply.text == text_of(reply.token_ids[:-1])


async def test_a_stop_string_ends_plain_and_speculative_replies_alike(pair, oracle):
    text = text_of(oracle.generate(PROMPT, 60, **FILTERED))
    stop = text[30:33]
    plain, speculative = [
        await pair.client.generate(
            PROMPT, stop_strings=stop, top_logprobs=1, max_draft_tokens=size, **FILTERED
        )
        for size in (0, 16)
    ]
    assert plain.text == speculative.text == text[: text.index(stop)]
    assert (
        plain.token_ids
        == speculative.token_ids
        == [entry.token_id for entry in speculative.logprobs]
    )
    assert text_of(plain.token_ids) == plain.text + stop
    assert (speculative.finish.reason, speculative.finish.output_tokens) == (
        FINISH_REASON_STOP,
        len(plain.token_ids),
    )


@pytest.mark.parametrize("ending", ["length", "stop string", "stop id"])
async def test_a_reply_resumes_from_any_response_with_nothing_lost_or_repeated(
    pair, oracle, ending
):
    truth = oracle.generate(PROMPT, 14, **FILTERED)
    options = FILTERED | {
        "max_tokens": 14,
        "stop_strings": [text_of(truth[4:7]) + "~~", text_of(truth[-1:]) + "~~"],
    }
    if ending == "stop string":
        options["stop_strings"].append(text_of(truth[9:11]))
    if ending == "stop id":
        options["stop_token_ids"] = [truth[9]]
    responses = [
        response async for response in pair.client.stream(PROMPT, max_draft_tokens=0, **options)
    ]
    whole = Reply.join(responses)
    for count in range(1, len(responses) + 1):
        head = Reply.join(responses[:count])
        resume = Resume(output_token_ids=head.token_ids, text_bytes=len(head.text.encode()))
        tail = await pair.client.generate(PROMPT, resume=resume, max_draft_tokens=3, **options)
        assert (head.text + tail.text, head.token_ids + tail.token_ids) == (
            whole.text,
            whole.token_ids,
        )
        assert (tail.finish.reason, tail.finish.output_tokens) == (
            whole.finish.reason,
            len(whole.token_ids),
        )


async def test_both_services_reuse_a_prefix_only_under_the_same_salt(pair):
    runner, rows = pair.draft.drafter.model.runner, []
    found = []
    with observe_passes(runner, lambda segments: rows.append(len(segments[0].token_ids))):
        for salt in ("tenant", "tenant", "another"):
            rows.clear()
            reply = await pair.client.generate(
                PROMPT * 11, max_tokens=3, max_draft_tokens=1, cache_salt=salt, **GREEDY
            )
            found.append((reply.finish.cached_tokens, sum(rows) < 20))
    assert found == [(0, False), (96, True), (0, False)]


async def test_the_blocking_client(pair, oracle):
    def call():
        with Client(pair.draft.address) as client:
            return client.generate(text_of(PROMPT), max_tokens=8, **GREEDY)

    assert (await asyncio.to_thread(call)).token_ids == oracle.generate(PROMPT, 8, **GREEDY)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (
            {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1},
            (0.6, 0.9, 20, 1.1),
        ),
        ({"do_sample": False, "temperature": 0.6}, (0, 1, 0, 1)),
    ],
)
async def test_unset_options_take_the_checkpoints_values_and_zero_is_not_unset(
    zoo, stated, expected
):
    async with serve(zoo.model(generation=stated | {"eos_token_id": [EOS, 50]})) as services:
        reply = await services.client.generate(PROMPT, logit_bias={50: 100})
        overridden = await services.client.generate(PROMPT, max_tokens=1, top_k=0, temperature=2)
    sampling = reply.start.sampling
    assert (
        sampling.temperature,
        sampling.top_p,
        sampling.top_k,
        sampling.repetition_penalty,
    ) == expected
    assert (reply.token_ids, reply.text) == ([50], "")
    assert (overridden.start.sampling.top_k, overridden.start.sampling.temperature) == (0, 2)


async def test_the_model_stops_guessing_at_the_end_of_its_own_context(zoo):
    target, draft = (zoo.model(max_position_embeddings=length) for length in (128, 32))
    async with serve(target, draft, **EXACT_CHAINS) as services:
        responses = [r async for r in services.client.stream(PROMPT, max_draft_tokens=4, **GREEDY)]
    reply = Reply.join(responses)
    assert reply.token_ids == Oracle(target).generate(PROMPT, 128 - len(PROMPT), **GREEDY)
    guessed = [index < r.accepted_tokens for r in responses for index in range(len(r.token_ids))]
    assert any(guessed[: 32 - len(PROMPT)])
    assert not any(guessed[32 - len(PROMPT) :])
    assert reply.finish.drafted_tokens == reply.finish.accepted_tokens


async def test_a_window_is_clamped_to_the_targets_context(zoo):
    learned_positions, prompt = zoo.model("gpt2", n_positions=64), (PROMPT * 7)[:61]
    async with serve(learned_positions, learned_positions) as services:
        for limit in (None, 50):
            reply = await services.client.generate(
                prompt, max_tokens=limit, max_draft_tokens=8, **GREEDY
            )
            assert reply.token_ids == Oracle(learned_positions).generate(prompt, 3, **GREEDY)
            assert reply.finish.reason == FINISH_REASON_LENGTH


@pytest.mark.parametrize("heads", [(128, 256), (256, 128), (128, 64)])
async def test_heads_of_different_sizes_share_one_tokenizer(zoo, heads):
    target, draft = (zoo.model(vocab_size=size) for size in heads)
    async with serve(target, draft) as services:
        reply = await services.client.generate(
            PROMPT, max_tokens=40, max_draft_tokens=4, **FILTERED
        )
    assert reply.token_ids == Oracle(target).generate(PROMPT, 40, **FILTERED)
    assert reply.finish.drafted_tokens > 100


async def test_two_swapped_ids_are_refused_at_start_by_name(zoo, target):
    swapped = [*TOKENS[:10], TOKENS[11], TOKENS[10], *TOKENS[12:]]
    with pytest.raises(
        StartupError, match=r"2 of 99 ids \(id 10 is 'h' in the target and 'i' in the draft; id 11"
    ):
        async with serve(target, zoo.model(tokens=swapped)):
            pass


@pytest.mark.drafting_fails
async def test_a_draft_that_fails_leaves_plain_decoding(target, good_draft, oracle, caplog):
    async with serve(target, good_draft) as services:
        fail_passes(services.draft.drafter.model.runner)
        reply = await services.client.generate(
            PROMPT, max_tokens=20, max_draft_tokens=4, timeout=15, **GREEDY
        )
    assert reply.token_ids == oracle.generate(PROMPT, 20, **GREEDY)
    assert reply.finish.fallback == "draft_error"
    assert "go on without it" in caplog.text
