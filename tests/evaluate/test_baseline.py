"""Timing another server, from a scripted stream."""

import json
import signal
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from draftwire_cli.evaluate.baseline import Baseline, BaselineError


def timed(delta, tokens_so_far=None):
    """A reply of 20 tokens, whose first chunk is `delta`."""
    usage = tokens_so_far and {"completion_tokens": tokens_so_far}
    events = [
        {"choices": [{"delta": delta}], "usage": usage},
        {"choices": [{"delta": {"content": "b"}}]},
        {"usage": {"completion_tokens": 20, "prompt_tokens": 5}},
    ]
    stream = [b"data: " + json.dumps(own).encode() for own in events]
    server = SimpleNamespace(open=lambda route, body: nullcontext(stream))
    return Baseline(server, "model").generate({"messages": []})


def test_tokens_that_were_held_back_do_not_count_towards_the_rate():
    call = {"tool_calls": [{"function": {"name": "f"}}]}
    assert (timed({"content": "a"}).later_tokens, timed(call, 12).later_tokens) == (19, 8)
    with pytest.raises(BaselineError, match="how many tokens began its tool call"):
        timed(call)


def test_ctrl_c_does_not_wait_for_a_stalled_batch():
    program = """
import threading
from draftwire_cli.evaluate.measure import together
together(lambda _: print(flush=True) or threading.Event().wait(), [1, 2])
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
