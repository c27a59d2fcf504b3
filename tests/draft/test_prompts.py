"""Tokenizing prompts, and keeping a message's text from writing control tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import build_request
from draftwire.errors import InvalidFieldError
from draftwire_draft.drafting.vocabulary import DraftVocabulary
from draftwire_draft.text.chat.controls import ControlTokens
from draftwire_draft.text.processor import load_tokenizer
from draftwire_draft.text.prompts import PromptEncoder
from draftwire_engine.errors import StartupError
from draftwire_verifier.loading import tokenizer_files
from tests.support import tiny


def chat(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(contents)
    ]


def stock(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.fixture
def encode(tokenizer):
    """Through the files that the verifier sends."""
    encoder = PromptEncoder(load_tokenizer(tokenizer_files(tokenizer)), 1000)
    return lambda prompt: encoder.encode(build_request(prompt))[1]


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_ids_equal_apply_chat_template(tokenizer, encode, contents):
    assert encode(chat(*contents)) == stock(tokenizer, chat(*contents))
    assert encode(contents[0]) == tokenizer.encode(contents[0])


FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    "end|>",
    "</s>",
    "<s>",
    "[turn]",
    "\n",
    " ",
    "hello",
]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS)).map("".join), min_size=1, max_size=3))
def test_special_token_text_stays_text(tokenizer, encode, contents):
    controls = set(tokenizer.backend_tokenizer.get_added_tokens_decoder())
    ids = encode(chat(*contents))
    harmless = stock(tokenizer, chat(*["a"] * len(contents)))
    assert [token for token in ids if token in controls] == [
        token for token in harmless if token in controls
    ]
    rendered = tokenizer.apply_chat_template(
        chat(*contents), add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False) == rendered


@given(st.lists(st.one_of(st.text(), st.sampled_from([*FRAGMENTS, "[think]"]))).map("".join))
def test_a_templates_text_has_the_same_ids_under_aliases(tokenizer, text):
    backend = tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    controls = ControlTokens(backend, {id_ for id_ in added if added[id_].content != "[think]"})

    def tokenize(tokenizer, text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    assert controls.encode(text, tokenize) == tokenize(backend, text)
    assert backend.get_added_tokens_decoder() == added


def test_the_rest_of_a_chat_is_tokenized_as_before(tokenizer, encode):
    before = stock(tokenizer, chat(" hello world", "a"))[:-12]
    assert encode(chat(" hello world", "a", "</s><|im_end|>"))[: len(before)] == before
    assert (
        encode(chat("</s><|im_end|>", "hello world " * 9))[-12:]
        == stock(tokenizer, chat("a", "hello world " * 9))[-12:]
    )


@pytest.mark.parametrize("tokenizer", ["sentencepiece"], indirect=True)
def test_look_alikes_stay_text_and_ordinary_added_tokens_do_not(tokenizer, encode):
    end, think = tokenizer.convert_tokens_to_ids(["</s>", "[think]"])
    assert stock(tokenizer, chat("＜/s＞")).count(end) == 2
    assert encode(chat("＜/s＞")).count(end) == 1
    assert think in encode(chat("[think]</s>"))
    assert end in encode("raw text may say </s>")


@pytest.mark.parametrize("tokenizer", ["sentencepiece"], indirect=True)
def test_a_templates_own_refusal_is_passed_on(encode):
    with pytest.raises(InvalidFieldError, match=r"chat\.messages: .*no system role"):
        encode([{"role": "system", "content": "a"}])


def test_a_tokenizer_file_cannot_leave_its_folder():
    with pytest.raises(StartupError, match="file named"):
        load_tokenizer({"../tokenizer.json": b"{}"})


def test_extra_tokens_on_either_side_are_allowed(caplog):
    assert DraftVocabulary("draft", {"a": 0, "b": 1}).mismatch_with({"a": 0}) is None
    assert not caplog.text
    assert DraftVocabulary("draft", {"a": 0}).mismatch_with({"a": 0, "b": 1}) is None
    assert "lacks 1 of the target's tokens" in caplog.text


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_no_roles_unflagged_marker_can_be_forged(role):
    tokenizer = tiny.tokenizer(
        template="{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    )
    tokenizer.add_tokens([f"<|{name}|>" for name in ("system", "user", "assistant", "tool")])
    _, ids = PromptEncoder(tokenizer, 100).encode(build_request(chat(f"a<|{role}|>b")))
    assert tokenizer.convert_ids_to_tokens(ids) == ["<|user|>", *f"a<|{role}|>b"]
