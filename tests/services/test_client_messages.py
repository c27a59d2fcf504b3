"""The Python client takes messages and options as users of other clients write them."""

import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletionMessage

from draftwire import build_request
from draftwire.errors import InvalidOptionError


def user(content):
    return [{"role": "user", "content": content}]


def test_text_parts_are_joined_as_over_http():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert build_request(user(parts)) == build_request(user("a\nb"))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [([{"type": "image_url"}], "one is 'image_url'"), (5, "must be text"), (["a"], "must be text")],
)
def test_other_content_is_refused_by_name(content, complaint):
    with pytest.raises(InvalidOptionError, match=complaint):
        build_request(user(content))


def test_a_reply_from_openais_client_can_be_a_turn():
    reply = ChatCompletionMessage(
        role="assistant", content="a", annotations=[], reasoning_content="b"
    )
    (turn,) = build_request([reply.model_dump()]).chat.messages
    assert (turn.role, turn.content, turn.reasoning) == ("assistant", "a", "b")


@pytest.mark.parametrize(
    ("given", "meant"),
    [("stop", "stop_strings"), ("max_new_tokens", "max_tokens"), ("temprature", "temperature")],
)
def test_an_unknown_option_gets_a_hint(given, meant):
    with pytest.raises(TypeError, match=f"did you mean '{meant}'"):
        build_request("a", **{given: 1})


def test_joining_a_long_tool_call_takes_linear_memory():
    script = """
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import ToolCall
from psutil import Process
pieces = [ToolCall(id="a", name="f"), *[ToolCall(arguments="four")] * 20_000, ToolCall(index=1)]
before = Process().memory_info().rss
first, second = join_calls(pieces)
assert (first.id, first.name, first.arguments, second.index) == ("a", "f", "four" * 20_000, 1)
print(Process().memory_info().rss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 20 << 20
