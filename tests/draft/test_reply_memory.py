"""Joining a reply's pieces takes memory in proportion to the reply."""

import subprocess
import sys

# protobuf's memory is native, so only a fresh process's peak shows it.
SCRIPT = """
from pathlib import Path
from draftwire import FINISH_REASON_STOP, GenerateRequest
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart, ToolCall
from draftwire_draft.api.openai.replies import ReplyBuilder
from draftwire_draft.api.openai.schema import ChatBody
from draftwire_draft.text.records import Response

def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024

body = ChatBody(messages=[{"role": "user", "content": "a"}])
builder = ReplyBuilder(body, [GenerateRequest()], "model", "id")
before = peak_megabytes()
builder.add(0, Response(start=GenerationStart(), tool_calls=[ToolCall(name="f")]))
for _ in range(20_000):
    piece = ToolCall(arguments="args")
    builder.add(0, Response(text="text", reasoning="idea", token_ids=[1], tool_calls=[piece]))
builder.add(0, Response(finish=GenerationFinish(reason=FINISH_REASON_STOP)))
message = builder.finish()["choices"][0]["message"]
assert message["content"] == "text" * 20_000
assert message["reasoning"] == "idea" * 20_000
assert message["tool_calls"][0]["function"]["arguments"] == "args" * 20_000
print(peak_megabytes() - before)
"""


def test_a_reply_of_20_000_responses_that_is_not_streamed_takes_little_memory():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 100
