"""Timing another server, from a scripted stream or a local HTTP server."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from draftwire_cli.evaluate.baseline import Baseline, BaselineError, Server
from draftwire_cli.evaluate.http import http_client
from draftwire_cli.pair import free_address

SEPARATORS = "a\u2028b\x85c"


class OneReply(BaseHTTPRequestHandler):
    """Streams SEPARATORS as a completion, and has no other route."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.end_headers()
        usage = {"completion_tokens": 1, "prompt_tokens": 5}
        event = {"choices": [{"text": SEPARATORS}], "usage": usage}
        self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode())


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), OneReply) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_reply_is_read_whole_and_past_any_proxy_variable(url, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{free_address()}")
    http_client.cache_clear()
    timing = Baseline(Server(url), "model").generate({"prompt": "a"})
    assert timing.responses[0].text == SEPARATORS


def test_a_refusal_and_a_closed_port_are_baseline_errors(url):
    with pytest.raises(BaselineError) as caught:
        Baseline(Server(url), "model").generate({"messages": []})
    assert caught.value.status == 404
    with pytest.raises(BaselineError, match="ConnectError"):
        Baseline(Server(f"http://{free_address()}"), None)


def timed(delta, tokens_so_far=None):
    """A reply of 20 tokens, whose first chunk is `delta`."""
    usage = tokens_so_far and {"completion_tokens": tokens_so_far}
    events = [
        {"choices": [{"delta": delta}], "usage": usage},
        {"choices": [{"delta": {"content": "b"}}]},
        {"usage": {"completion_tokens": 20, "prompt_tokens": 5}},
    ]
    stream = [b"data: " + json.dumps(event).encode() for event in events]
    server = SimpleNamespace(open=lambda route, body: nullcontext(stream))
    return Baseline(server, "model").generate({"messages": []})


def test_tokens_that_were_held_back_do_not_count_towards_the_rate():
    call = {"tool_calls": [{"function": {"name": "f"}}]}
    assert timed({"content": "a"}).later_tokens == 19
    assert timed(call, 12).later_tokens == 8
    with pytest.raises(BaselineError, match="how many tokens began its tool call"):
        timed(call)


def test_a_strict_server_gets_only_openais_fields():
    bodies = []

    def open_strictly(route, body):
        bodies.append(body)
        if "cache_salt" in body:
            raise BaselineError("unknown field", 400)
        event = {"choices": [{"text": "a"}], "usage": {"completion_tokens": 1, "prompt_tokens": 1}}
        return nullcontext([b"data: " + json.dumps(event).encode()])

    baseline = Baseline(SimpleNamespace(open=open_strictly), "model")
    baseline.generate({"prompt": "a", "top_p": 0.5, "top_k": 0, "cache_salt": "s"})
    assert (bodies[0]["top_k"], bodies[0]["cache_salt"]) == (-1, "s")
    assert bodies[1].keys() == {"prompt", "top_p", "model", "stream", "stream_options"}
    assert not baseline.takes_extensions


def test_vllms_counters_are_summed_over_its_engines(url):
    metrics = b"""# TYPE vllm:spec_decode_num_accepted_tokens_total counter
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 5.0
vllm:spec_decode_num_accepted_tokens_total{engine="1"} 2.0
vllm:spec_decode_num_draft_tokens_total{engine="0"} 20.0"""
    server = SimpleNamespace(open=lambda route: nullcontext(metrics.splitlines()))
    assert Baseline(server, "model").speculation_counts() == {"accepted": 7, "drafted": 20}
    assert Baseline(Server(url), "model").speculation_counts() is None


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
