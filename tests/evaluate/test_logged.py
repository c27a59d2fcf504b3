"""What is read from a log of API requests, besides the prompts."""

import pytest

from draftwire_cli.evaluate.logged import check_against_api, logged_options
from draftwire_cli.evaluate.records import PromptsError, Record
from draftwire_cli.evaluate.samples import sample_from

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


def samples_of(*values):
    return [sample_from(Record(line, value)) for line, value in enumerate(values, start=1)]


def test_sampling_settings_mean_what_they_mean_to_the_api():
    settings = {"top_p": 0.5, "max_completion_tokens": 9, "extra_body": {"top_k": -1}, "seed": 4}
    filtered, greedy, bare = samples_of(
        {"body": REQUEST | settings}, REQUEST | {"top_p": 0}, "Hello"
    )
    assert logged_options(filtered) == {"top_p": 0.5, "top_k": 0, "max_tokens": 9}
    assert logged_options(greedy) == {"temperature": 0}
    assert logged_options(bare) == {}


def test_a_bad_setting_is_refused_with_its_line():
    with pytest.raises(PromptsError, match="line 1: temperature"):
        logged_options(*samples_of(REQUEST | {"temperature": "hot"}))


def test_every_field_that_the_api_refuses_is_counted():
    check = check_against_api(
        samples_of(
            {"custom_id": "a", "body": REQUEST | {"n": 2}},
            REQUEST
            | {"category": "chat", "extra_body": {"lora.name": "a"}, "use_beam_search": True},
            REQUEST | {"use_beam_search": True},
            "Not a logged request",
        )
    )
    assert (check.requests, check.accepted) == (3, 1)
    found = {field.name: (field.requests, field.first_line) for field in check.refused_fields}
    assert found == {"use_beam_search": (2, 2), "lora.name": (1, 2)}
    assert check_against_api(samples_of("Hello", {"messages": REQUEST["messages"]})) is None
