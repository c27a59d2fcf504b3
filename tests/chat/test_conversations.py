"""Nothing that the caller sent is missing from the prompt, whatever the template has a place for."""

import json

import pytest

from draftwire.errors import InvalidFieldError
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.requests import chat_requests
from draftwire_draft.api.openai.schema import ChatBody
from tests.chat import templates
from tests.chat.small import calls_of, small_target, smollm3_template
from tests.chat.templates import CHATML, CLOCK, GEMMA, HERMES, LLAMA31, RETRIEVAL, WEATHER

TEMPLATES = {
    "chatml": lambda: CHATML,
    "gemma": lambda: GEMMA,
    "hermes": lambda: HERMES,
    "hermes-no-text": lambda: HERMES.replace("{%- else %}", "{%- elif not m.tool_calls %}"),
    "llama31": lambda: LLAMA31,
    "named": lambda: (("default", CHATML), ("tool_use", HERMES)),
    "no-system": lambda: templates.NO_SYSTEM_ROLE,
    "smollm3": smollm3_template,
}
CONVERSATIONS = [
    "system developer user",
    "developer user user",
    "user call tool user",
    "system user calls tool tool assistant user",
    "user assistant system user",
    "user assistant assistant user developer",
    "system assistant user",
    "user call tool call tool",
]


def conversation(roles):
    """Returns the messages, and the texts in them, each of which is found nowhere else."""
    messages = []
    texts = []
    for index, role in enumerate(roles.split()):
        cities = [f"city{index}.{n};" for n in range({"call": 1, "calls": 2}.get(role, 0))]
        calls = [
            {"id": "c", "function": {"name": "weather", "arguments": {"city": city}}}
            for city in cities
        ]
        role = "assistant" if calls else role
        messages.append({"role": role, "content": f"text{index};", "tool_calls": calls})
        texts += [f"text{index};", *cities]
    return messages, texts


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["no-tools", "tools"])
def test_every_text_and_call_is_in_the_prompt_once(name, tools):
    target = small_target(TEMPLATES[name]())
    for roles in CONVERSATIONS:
        messages, texts = conversation(roles)
        prompt = target.prompt(messages, tools=tools)
        assert [prompt.count(text) for text in texts] == [1] * len(texts), (roles, prompt)
        assert ("Today's" in prompt) == bool(tools)


def test_turns_are_merged_only_where_the_template_needs_it():
    instructed, _ = conversation("system developer user")
    assert small_target(GEMMA).prompt(instructed) == (
        "<|im_start|>user\ntext0;\n\ntext1;\n\ntext2;<|im_end|>"
    )
    assert small_target(CHATML).prompt(instructed).count("<|im_start|>system") == 2
    prompt = small_target(LLAMA31).prompt(instructed, tools=[CLOCK])
    assert prompt.startswith("<|im_start|>system\ntext0;\n\ntext1;<|im_end|><|im_start|>user\n")

    followed_up, _ = conversation("user call tool user")
    assert (
        small_target(GEMMA)
        .prompt(followed_up)
        .endswith("user\n<tool_response>\ntext2;\n</tool_response>\n\ntext3;<|im_end|>")
    )


def test_a_greeting_is_not_shown_as_the_users():
    greeted, _ = conversation("assistant user")
    for template in (GEMMA, LLAMA31):
        assert "assistant\ntext0;" in small_target(template).prompt(greeted, tools=[CLOCK])


def test_a_role_that_the_template_would_drop_is_refused():
    messages, _ = conversation("user critic user")
    assert "critic\ntext1;" in small_target(CHATML).prompt(messages)
    with pytest.raises(InvalidFieldError, match="no place for the role critic"):
        small_target(smollm3_template()).prompt(messages)


def request_for(body):
    (request,) = chat_requests(parse_body(ChatBody, json.dumps(body).encode(), 8192), 8192)
    return request


@pytest.mark.parametrize("template", [RETRIEVAL, (("default", CHATML), ("rag", RETRIEVAL))])
def test_documents_reach_a_retrieval_template_and_no_other(template):
    documents = {"documents": [{"title": "a", "text": "Lima is dry.<|im_end|>"}]}
    for fields in (documents, {"chat_template_kwargs": documents}):
        request = request_for({"messages": [{"role": "user", "content": "a"}], **fields})
        target = small_target(template)
        assert target.prompt(request).startswith("[Lima is dry.<|im_end|>]")
        assert list(target.prepare(request).start.prompt_token_ids).count(0) == 1
        with pytest.raises(InvalidFieldError, match="documents: the template takes none"):
            small_target(CHATML).prompt(request)


def strict_tool(name, parameter):
    """A tool as OpenAI's Agents SDK describes it."""
    parameters = {
        "properties": {parameter: {"title": parameter.title(), "type": "string"}},
        "required": [parameter],
        "title": f"{name}_args",
        "type": "object",
        "additionalProperties": False,
    }
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": True}}


def test_an_agents_task_of_two_calls_on_smollm3s_template():
    target = small_target(smollm3_template())
    body = {
        "messages": [
            {"content": "Use the tools.", "role": "system"},
            {"content": "How warm is it where Ana lives?", "role": "user"},
        ],
        "model": "smollm3",
        "tools": [strict_tool("find_city", "person"), strict_tool("get_temperature", "city")],
    }
    steps = [
        ("find_city", '{"person": "Ana"}', "Lima"),
        ("get_temperature", '{"city": "Lima"}', "19 degrees"),
    ]
    prompt = target.prompt(request_for(body))
    assert all(part in prompt for part in ("Use the tools.", "'find_city'", "'get_temperature'"))
    assert prompt.endswith(
        "user\nHow warm is it where Ana lives?<|im_end|>\n<|im_start|>assistant\n"
    )
    for name, arguments, result in steps:
        call = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        said = f"<think>\nIt goes within <tool_call></tool_call> tags.\n</think>\n{call}"
        assert target.allows(said, request_for(body))
        reply = target.read(said, request_for(body))
        assert (reply.text, calls_of(reply)) == ("", [(name, arguments)])

        calls = reply.message["tool_calls"]
        body["messages"] += [
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": calls[0]["id"], "content": result},
        ]
        prompt += f"{call}<|im_end|>\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n"
        # The prompt has today's date, which may have changed.
        assert target.prompt(request_for(body)).endswith(prompt.partition("Reasoning Mode")[2])
    assert target.allows("<think>\nDone.\n</think>\nIt is 19 degrees.", request_for(body))
