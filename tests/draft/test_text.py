"""Detokenizing, stop strings, and the responses that a transcript makes of passes."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from draftwire import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Reply
from draftwire.v1.options_pb2 import TokenLogprob
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.text.detokenizer import Detokenizer, TokenTexts
from draftwire_draft.text.stop_strings import StopMatcher
from draftwire_draft.text.transcript import Transcript
from tests.support import tiny
from tests.support.bench import start_message
from tests.support.transcripts import commit, respond

tiny_tokenizer = functools.cache(tiny.tokenizer)
MIXED = "hello 한국어 문장, 漢字と仮名 👩‍👩‍👧 🇰🇷 world é"


def transcript(tokenizer, output=(), text_bytes=0, **options):
    model = GetModelInfoResponse(eos_token_ids=[tiny.EOS])
    return Transcript(
        TokenTexts(tokenizer.backend_tokenizer),
        model,
        start_message([5], output, **options),
        text_bytes,
    )


def test_mixed_scripts_split_at_every_boundary_join_to_one_decode(tokenizer):
    ids = tokenizer.encode(" " + MIXED, add_special_tokens=False)
    for split in range(1, len(ids)):
        whole = transcript(tokenizer)
        head = respond(whole, commit(ids[:split])).text
        tail = commit(ids[split:], finish_reason=FINISH_REASON_LENGTH)
        assert head + respond(whole, tail).text == " " + MIXED
        assert (
            head + respond(transcript(tokenizer, ids[:split], len(head.encode())), tail).text
            == " " + MIXED
        )


def test_sentencepiece_keeps_its_leading_spaces(sentencepiece):
    detokenizer = Detokenizer(TokenTexts(sentencepiece.backend_tokenizer))
    ids = sentencepiece.convert_tokens_to_ids(["▁hello", "<s>", "▁world", "▁", "▁a"])
    assert [detokenizer.push(token) for token in ids] == [" hello", "", " world", " ", " a"]


@given(
    st.lists(
        st.one_of(st.integers(0, 260), st.integers(110, 135), st.integers(0, 49151)), max_size=80
    )
)
def test_any_ids_stream_to_their_full_decode(byte_level, ids):
    detokenizer = Detokenizer(TokenTexts(byte_level.backend_tokenizer))
    streamed = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
    assert streamed == byte_level.backend_tokenizer.decode(ids)


def test_a_long_run_of_invalid_bytes_streams_and_recovers(byte_level):
    ids = byte_level.encode("한")[-1:] * 100 + byte_level.encode("한 ok")
    detokenizer = Detokenizer(TokenTexts(byte_level.backend_tokenizer))
    pieces = [detokenizer.push(token) for token in ids]
    assert len("".join(pieces[:100])) >= 97
    assert "".join(pieces) == byte_level.decode(ids)


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    st.lists(st.text("abc", max_size=3)),
)
def test_stop_matching_equals_searching_the_whole_text(stops, pieces):
    matcher = StopMatcher(stops)
    shown = ""
    text = ""
    for piece in pieces:
        shown = shown + matcher.push(piece)
        text = text + piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert shown == text[: min(found)]
            assert text[len(shown) :].startswith(matcher.matched)
            return
        assert matcher.matched is None
        assert len(shown) == next(
            i
            for i in range(len(text) + 1)
            if not text[i:] or any(s.startswith(text[i:]) for s in stops)
        )
    assert shown + matcher.flush() == text


def test_a_stop_string_early_in_a_long_window_cuts_ids_logprobs_and_usage():
    tokenizer = tiny.tokenizer()
    ids = tokenizer.encode("abXYcdefghijklmno")
    logprobs = [TokenLogprob(token_id=token) for token in ids]
    scores = [[(token, 0.0)] for token in ids]
    window = commit(ids, logprobs=scores, num_verified=16, finish_reason=FINISH_REASON_LENGTH)
    response = respond(transcript(tokenizer, stop_strings=["XY"]), window)
    assert response.text == "ab"
    assert response.token_ids == ids[:4]
    assert list(response.logprobs) == logprobs[:4]
    finish = response.finish
    assert finish.reason == FINISH_REASON_STOP
    assert finish.stop_string == "XY"
    assert finish.output_tokens == 4
    assert finish.accepted_tokens == 4
    assert finish.drafted_tokens == 16


def test_stop_strings_pass_until_min_tokens():
    tokenizer = tiny.tokenizer()
    reader = transcript(tokenizer, stop_strings=["XY"], min_tokens=3)
    assert respond(reader, commit(tokenizer.encode("aXYbXYc"))).text == "aXYb"


def test_a_stop_id_has_no_text_and_releases_what_was_held():
    tokenizer = tiny.tokenizer()
    ids = tokenizer.encode("aX!")
    reader = transcript(tokenizer, stop_strings=["XY"], stop_token_ids=ids[-1:])
    response = respond(reader, commit(ids, finish_reason=FINISH_REASON_STOP))
    assert response.text == "aX"
    assert response.token_ids == ids
    assert response.accepted_text_bytes == 1


@given(
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.booleans()), min_size=1),
    st.lists(st.text("abc", min_size=2, max_size=5), max_size=2),
)
def test_merging_passes_changes_neither_the_reply_nor_its_usage(passes, stops):
    tokenizer = tiny_tokenizer()

    def responses(merging):
        reader = transcript(tokenizer, stop_strings=stops)
        written = []
        for index, (text, is_written) in enumerate(passes, start=1):
            ids = tokenizer.encode(text)
            reason = FINISH_REASON_LENGTH if index == len(passes) else 0
            scores = [[(token, -index)] for token in ids]
            reader.add(commit(ids, num_verified=5, finish_reason=reason, logprobs=scores))
            if reader.is_complete:
                return [*written, respond(reader)]
            if is_written or not merging:
                written.append(respond(reader))
        raise AssertionError("it never finished")

    merged = responses(merging=True)
    reply = Reply.join(merged)
    assert reply == Reply.join(responses(merging=False))
    assert sum(response.passes for response in merged) == reply.finish.target_passes
    assert sum(response.accepted_tokens for response in merged) == reply.finish.accepted_tokens
    assert sum(response.drafted_tokens for response in merged) == reply.finish.drafted_tokens


def test_stop_strings_that_keep_nearly_matching_cost_comparisons_linear_in_the_text():
    comparisons = 0

    class Counted(str):
        __slots__ = ()

        def startswith(self, prefix):
            nonlocal comparisons
            comparisons += 1
            return super().startswith(prefix)

    matcher = StopMatcher([Counted("a" * 500 + f"<{index}>" + "a" * 500) for index in range(64)])
    shown = "".join(matcher.push("a") for _ in range(2000))
    assert shown == "a" * 1500
    assert 2000 <= comparisons <= 2 * 2000
