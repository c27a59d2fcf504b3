"""The options that shape a prompt's ids and a reply's text."""

import pytest
from tokenizers import processors

from draftwire import build_request
from draftwire.errors import InvalidFieldError
from draftwire_draft.text.processor import load_tokenizer
from draftwire_draft.text.prompts import PromptEncoder
from draftwire_verifier.loading import tokenizer_files
from tests.chat.small import CHAT, EOS, calls_of, small_target
from tests.chat.templates import CHATML, CLOCK, HERMES, LLAMA3
from tests.support import tiny

BEGUN = [*CHAT, {"role": "assistant", "content": "Once <|im_end|>upon "}]
BOS = 1


@pytest.fixture(scope="module")
def encode():
    """Encodes with a tokenizer that puts BOS before a text, for a context of 20 and a cache of 16."""
    made = tiny.tokenizer()
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<open> $A", special_tokens=[("<open>", BOS)]
    )
    encoder = PromptEncoder(load_tokenizer(tokenizer_files(made)), 20)
    return lambda prompt, **options: encoder.encode(build_request(prompt, **options), 16)[1]


def test_special_tokens_are_added_to_text_unless_the_request_says_otherwise(encode):
    assert (encode("ab"), encode("ab", add_special_tokens=False)) == ([BOS, 3, 4], [3, 4])
    assert encode(CHAT, add_special_tokens=True) == [BOS, *encode(CHAT)]
    assert encode([3], add_special_tokens=True) == [3]


def test_truncation_keeps_the_first_special_token_and_the_ending(encode):
    assert encode("abcd", truncate_prompt_tokens=3) == [BOS, 5, 6]
    assert encode("abcd", truncate_prompt_tokens=9) == encode("abcd")
    assert encode("abcd", truncate_prompt_tokens=1) == [BOS]
    assert encode([3, 4, 5], truncate_prompt_tokens=2) == [4, 5]
    assert encode("a" * 200_000 + "b", truncate_prompt_tokens=-1) == [BOS, *[3] * 14, 4]
    long_chat = [{"role": "user", "content": "a" * 200_000}]
    assert encode(long_chat, truncate_prompt_tokens=13) == encode(CHAT)[-13:]


def test_a_prompt_ends_as_the_request_says():
    target = small_target(HERMES)
    assert target.prompt(add_generation_prompt=False) == "<|im_start|>user\na<|im_end|>\n"
    assert target.prompt(BEGUN, continue_final_message=True).endswith("\nOnce <|im_end|>upon ")
    ids = target.prepare(BEGUN, continue_final_message=True).start.prompt_token_ids
    assert list(ids).count(EOS) == 1


def test_a_continued_message_keeps_its_space_and_its_open_thought():
    sentencepiece = small_target(CHATML, sentencepiece=True)
    assert sentencepiece.read(" a", BEGUN, continue_final_message=True).text == " a"
    thinking = [*CHAT, {"role": "assistant", "content": "<think>Well, let me see, perhaps"}]
    reply = small_target(HERMES).read(" so.</think>Yes", thinking, continue_final_message=True)
    assert (reply.reasoning, reply.text) == (" so.", "Yes")


def test_special_tokens_are_shown_on_request():
    read = small_target(HERMES).read
    assert read("a<|im_start|>b", skip_special_tokens=False).text == "a<|im_start|>b"
    assert read("a<|im_end|>", skip_special_tokens=False, ignore_eos=True).text.count("im_end") == 2
    stopped = read("a<|im_start|>b<|im_start|>c", skip_special_tokens=False, stop_strings="|>c")
    assert stopped.text == "a<|im_start|>b<|im_start"
    call = '<|python_tag|>{"name": "clock", "parameters": {}}'
    reply = small_target(LLAMA3).read(call, tools=[CLOCK], skip_special_tokens=False)
    assert calls_of(reply) == [("clock", "{}")]


@pytest.mark.parametrize("size", [1, 3, 20])
def test_a_stop_is_kept_on_request_and_reported(size):
    target = small_target(HERMES)
    ids = target.ids("one, two; three")
    windows = [ids[start : start + size] for start in range(0, len(ids), size)]
    reply = target.read_windows(windows, stop_strings="o; t", include_stop_str_in_output=True)
    assert (reply.text, reply.finish.stop_string) == ("one, two; t", "o; t")
    for keeps, text in ((False, "one"), (True, "one,")):
        options = {"stop_token_ids": ids[3:4], "include_stop_str_in_output": keeps}
        reply = target.read_windows([ids[:4]], **options)
        assert (reply.text, reply.finish.stop_token_id) == (text, ids[3])
    assert not target.read("a", stop_token_ids=[EOS]).finish.HasField("stop_token_id")


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "(" root ")" | digit\ndigit ::= [0-9]',
        '\ufeff# Brackets.\r\nroot ::= "(" root ")" | digit\r\ndigit ::= [0-9]\r\n',
        '\ufeffstart: part0 // }\r\npart0: "(" part0 ")" | TEXT\r\nTEXT: /[0-9]/',
    ],
)
def test_a_callers_grammar_binds_the_answer_after_the_reasoning(grammar):
    allows = small_target(HERMES).allows
    assert allows("((1))", grammar=grammar)
    assert allows("<think>Hm.</think>(2)", grammar=grammar)
    assert not allows("((1)", grammar=grammar)


def test_words_and_budgets_reach_the_verifier_as_ids():
    target = small_target(HERMES)
    start = target.prepare(bad_words=["ab", " ab", "  "], thinking_token_budget=7).start
    assert [word.token_ids for word in start.bad_words] == list(
        map(target.ids, ("ab", " ab", "  "))
    )
    budget = start.thinking_budget
    assert [*budget.open_token_ids, *budget.close_token_ids] == target.ids("<think></think>")
    opened = target.prepare(thinking_token_budget=0, chat_template_kwargs={"always_think": True})
    assert opened.start.HasField("thinking_budget")
    assert not opened.start.thinking_budget.open_token_ids
    assert (
        not small_target(CHATML).prepare(thinking_token_budget=7).start.HasField("thinking_budget")
    )
    with pytest.raises(InvalidFieldError, match="no token for </think>"):
        small_target(HERMES, markers=()).prepare(thinking_token_budget=7)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
        ("thinking_token_budget", {"thinking_token_budget": -1}),
        ("thinking_token_budget", {"prompt": "a", "thinking_token_budget": 1}),
        ("bad_words", {"bad_words": [""]}),
        ("bad_words", {"bad_words": ["a" * 65]}),
        ("bad_words", {"bad_words": ["a"] * 257}),
        ("structure.grammar", {"grammar": "root ::= other"}),
        ("structure.grammar", {"grammar": "root ::= " + "(" * 5000}),
        ("structure.grammar", {"grammar": 'a ::= "a"\n' * 513}),
        (
            "chat.continue_final_message",
            {"continue_final_message": True, "add_generation_prompt": True},
        ),
    ],
)
def test_a_bad_option_is_named(field, options):
    with pytest.raises(InvalidFieldError) as caught:
        small_target(HERMES).prepare(**options)
    assert caught.value.field == field
