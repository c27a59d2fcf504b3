"""Reasoning and tool calls come out the same however the reply was cut into tokens and windows."""

import random

import pytest

from draftwire import FINISH_REASON_LENGTH, Reply, Resume, build_request
from draftwire_draft.text.records import Commit
from tests.chat.templates import CLOCK, HERMES, LLAMA3, WEATHER
from tests.support.transcripts import respond

TRICKY = '{"city": "}\\" </tool_call> 水", "more": [{}, []]}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {TRICKY}}}\n</tool_call>'
BARE = f'{{"name": "weather", "parameters": {TRICKY}}}'
CASES = [  # the template, what the model says, and its reasoning, text and calls
    (HERMES, "<think>\na <tool_call>\n\nb\n</think>\n\nHi\n", "a <tool_call>\n\nb", "Hi\n", []),
    (HERMES, "\n<thin ice> </think> <tool_c", "", "\n<thin ice> </think> <tool_c", []),
    (HERMES, "<think>unfinished</thi", "unfinished</thi", "", []),
    (HERMES, f"<think>x</think>Look.\n{CALL}\n{CALL}\n", "x", "Look.", [("weather", TRICKY)] * 2),
    (
        HERMES,
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done',
        "",
        " Done",
        [("f", '{"a": 1}')],
    ),
    (
        HERMES,
        '<tool_call>{"name": "f", "arguments": {"a"b"}}\n</tool_call>Ok',
        "",
        "Ok",
        [("f", '{"a"b"}}\n')],
    ),
    (HERMES, '<tool_call>{"name": "f", "arguments": null}', "", "", [("f", "{}")]),
    (HERMES, '<tool_call>{"name": "clock"}', "", "", [("clock", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", "", [("f", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"cut', "", "", [("f", '{"cut')]),
    *(
        (HERMES, text, "", text, [])
        for text in ("a <tool_call> tag", "<tool_call>{no}</tool_call>", '<tool_call>{"na')
    ),
    (LLAMA3, f" {BARE}; {BARE}\n", "", "", [("weather", TRICKY)] * 2),
    (LLAMA3, '{"type": "function", "name": "clock", "parameters": {}}', "", "", [("clock", "{}")]),
    *(
        (LLAMA3, text, "", text, [])
        for text in ('{"name": "Ann", "parameters": {}} ok', f"Try {BARE}", "<think>a")
    ),
]


def read(target, windows, resume=None, **options):
    chat = [{"role": "user", "content": "a"}]
    request = build_request(chat, tools=[WEATHER, CLOCK], seed=1, resume=resume, **options)
    transcript = target.prepare(request).transcript
    responses = []
    for index, ids in enumerate(windows, start=1):
        reason = FINISH_REASON_LENGTH if index == len(windows) else 0
        responses.append(respond(transcript, Commit(ids, len(ids), finish_reason=reason)))
        if responses[-1].HasField("finish"):
            break
    return responses


def parts(responses):
    reply = Reply.join(responses)
    return reply.reasoning, reply.text, reply.tool_calls


@pytest.mark.parametrize(
    ("template", "said", "reasoning", "text", "calls"), CASES, ids=range(len(CASES))
)
def test_any_cut_and_any_resume_reads_as_one_token_at_a_time(
    target_with, tokenizer, template, said, reasoning, text, calls
):
    target = target_with(template)
    rng = random.Random(0)
    spelled = [id_ for character in said for id_ in tokenizer.encode(character)]
    for ids in (tokenizer.encode(said), spelled):
        singly = read(target, [[id_] for id_ in ids])
        truth = parts(singly)
        assert (*truth[:2], [(call.name, call.arguments) for call in truth[2]]) == (
            reasoning,
            text,
            calls,
        )
        assert singly[-1].finish.tool_calls == len({call.id for call in truth[2]}) == len(calls)
        for cut in range(1, len(ids)):
            assert parts(read(target, [ids[:cut], ids[cut:]])) == truth
        for cut in rng.sample(range(1, len(ids)), min(len(ids) - 1, 12)):
            resume = Resume(
                output_token_ids=ids[:cut], text_bytes=len(parts(singly[:cut])[1].encode())
            )
            assert parts(singly[:cut] + read(target, [ids[cut:]], resume)) == truth


@pytest.mark.parametrize("stop", ["\n", "}", '"', "city"])
def test_a_stop_string_cuts_text_but_no_call(target_with, tokenizer, stop):
    windows = [tokenizer.encode(f"{CALL} Done{stop} and more")]
    reply = Reply.join(read(target_with(HERMES), windows, stop_strings=stop))
    assert [call.arguments for call in reply.tool_calls] == [TRICKY]
    assert reply.finish.stop_string == stop
    assert reply.text == ("" if stop == "\n" else " Done")


def test_arguments_stream_before_the_call_ends(target_with, tokenizer):
    responses = read(target_with(HERMES), [[id_] for id_ in tokenizer.encode(CALL)])
    assert sum(bool(response.tool_calls) for response in responses) > 10


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"always_think": True}, ("a END", "b ", 4)), ({"enable_thinking": False}, ("", "a ", 0))],
)
def test_the_template_may_open_or_close_the_reasoning_and_stop_strings_spare_it(
    target_with, tokenizer, variables, expected
):
    ids = [
        id_ for piece in ("a", " ", "END", "</think>", "b END c") for id_ in tokenizer.encode(piece)
    ]
    reply = Reply.join(
        read(target_with(HERMES), [ids], chat_template_kwargs=variables, stop_strings="END")
    )
    assert (reply.reasoning, reply.text, reply.finish.reasoning_tokens) == expected
