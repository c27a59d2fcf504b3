"""The costliest known messages within the size limit, over HTTP and both services' RPCs."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc
import psutil
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue
from transformers import AutoTokenizer

from benchmarks.cpu_time import with_children
from benchmarks.limits.probe import Findings, Probe, body_of, probing
from draftwire import Client, Resume, build_request, transport
from draftwire.v1.options_pb2 import StoppingOptions
from draftwire.v1.verifier_pb2 import VerifyBatchRequest, VerifyRequest, VerifyStart, Window
from draftwire_serving.listener import GENERATION_SERVICE, VERIFIER_SERVICE

# It has 128,000 tokens, some of them very long, and a chat template with tools.
_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
_MAX_MB = 200
_MAX_SECONDS = 3.0
# The other stream and the health check may pause for this long, which is a probe's default timeout.
_MAX_PAUSE_SECONDS = 1.0
# For one message, each process may reserve this much more than it has. Untouched pages count too.
_CAP_BYTES = 512 << 20
_HEALTH_INTERVAL_SECONDS = 0.03

_MIB = 1 << 20
_CHAT = [{"role": "user", "content": "a"}]
_START = VerifyStart(prompt_token_ids=[1], stopping=StoppingOptions(max_tokens=1))


def _wide_text() -> str:
    """One emoji makes Python use four bytes for each character of a string."""
    return "🙂" + "a1" * (8 * _MIB - 200)


def _tools(parameters: Any) -> list[Any]:
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def _chain(links: int) -> dict[str, Any]:
    arrays = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)
    }
    return {"$ref": "#/$defs/0", "$defs": {**arrays, str(links): {}}}


def _nested(numbers: list[int], data: bytes) -> bytes:
    """Returns `data` serialized as the field that these field numbers lead to."""
    for number in reversed(numbers):
        data = bytes([number << 3 | 2]) + BytesValue(value=data).SerializeToString()[1:]
    return data


def _http_bodies() -> Iterator[tuple[str, bytes]]:
    yield "1,500 chained $defs", body_of(messages=_CHAT, guided_json=_chain(1500))
    yield "a runaway regex", body_of(prompt="a", guided_regex="a?" * 100_000)
    yield "n of 128, 15 MiB", body_of(prompt="a " * (15 * _MIB // 2), n=128)
    yield "400,000 messages", body_of(messages=_CHAT * 400_000)
    yield "4,096 long messages", body_of(messages=[{"role": "user", "content": "a1" * 100}] * 4096)
    yield "control tokens", body_of(messages=[{"role": "user", "content": "<|" * 750_000}])
    yield "a 1.5 MB prompt", body_of(prompt="hello world " * 125_000 + "a1" * 20_000)
    yield "a wide prompt", body_of(prompt=_wide_text())
    yield "40 long prompts", body_of(prompt=["a1" * 100_000] * 40)
    yield "a wide prediction", body_of(prompt="a", prediction={"content": _wide_text()})
    yield "5 million objects", body_of(prompt="a", metadata=[{}] * 5_000_000)
    yield "2 million ids", body_of(prompt=[100_000] * 2_000_000)
    yield "16 prompts of ids", body_of(prompt=[[100_000] * 131_000] * 16, min_tokens=2)
    yield "a tool of numbers", body_of(messages=_CHAT, tools=_tools({"a": [1.5] * 2_000_000}))
    yield "a truncated prompt", body_of(prompt="a1" * 786_000, truncate_prompt_tokens=8)
    words = [f"{number:03} {'information ' * 4}" for number in range(256)]
    yield "bad words, n of 128", body_of(prompt="a", bad_words=words, n=128)
    rules = "".join(f"r{n} ::= {'[a] ' * 10}r{n + 1}\n" for n in range(500))
    gbnf = {"grammar": f"root ::= r0\n{rules}r500 ::= [a]"}
    yield "GBNF for 128 prompts", body_of(prompt=["a"] * 128, structured_outputs=gbnf)
    yield "too many prompt logprobs", body_of(prompt=[1] * 20_000, prompt_logprobs=20)
    yield "128 echoes", body_of(prompt=[1] * 60_000, echo=True, n=128)
    yield "escaped emoji", b'{"prompt":"' + b"\\ud83d\\ude42" * 1_390_000 + b'\\ud83d"}'
    yield "lone surrogates", b'{"prompt":"' + b"\\ud800" * 2_700_000 + b'"}'


def _bodies_of_other_routes() -> Iterator[tuple[str, str, bytes]]:
    def body(**fields: Any) -> bytes:
        return json.dumps(fields, separators=(",", ":")).encode()

    def responses(**fields: Any) -> tuple[str, bytes]:
        return "/v1/responses", body(max_output_tokens=1, **fields)

    def turn(role: str, content: Any) -> dict[str, Any]:
        return {"role": role, "content": content}

    digits = "a1" * 780_000
    # It has nearly as many tokens as these routes take, and nearly as many bytes.
    longest = "a1" * 125_000 + " " * 1_300_000
    count = "/v1/messages/count_tokens"
    yield "tokenize 1.5M tokens", "/tokenize", body(prompt=digits)
    yield "tokenize the most", "/tokenize", body(prompt=longest, return_token_strs=True)
    yield "count 1.5M tokens", count, body(messages=[turn("user", digits)])
    yield "count control tokens", count, body(messages=[turn("user", "<|im_end|>" * 50_000)])
    yield "detokenize the most", "/detokenize", body(tokens=[1] * 786_000)
    yield "66,000 items", *responses(input=[{"role": "user"}] * 66_000)
    yield "16,384 items", *responses(input=[turn("assistant", "")] * 16_384)
    yield "39,000 parts", *responses(input=[turn("user", [{"type": "text", "text": ""}] * 39_000)])
    namespaces = [{"type": "namespace", "name": "n", "tools": []}] * 24_000
    yield "24,000 namespaces", *responses(input="a", tools=namespaces, stream=True)
    for name, role, block in (
        ("calls", "assistant", {"type": "tool_use", "id": "a", "name": "f"}),
        ("results", "user", {"type": "tool_result", "tool_use_id": "a"}),
    ):
        yield (
            f"28,000 {name}",
            "/v1/messages",
            body_of(messages=[turn(role, [block] * 28_000), *_CHAT]),
        )


def _generate_requests(tokenizer: Any) -> Iterator[tuple[str, Message | bytes]]:
    def resumed(opening: str, token: str) -> Message:
        token_ids = tokenizer.encode(opening) + tokenizer.encode(token) * 130_000
        # The refusal of text_bytes comes only when all the ids have been read.
        resume = Resume(output_token_ids=token_ids, text_bytes=-1)
        return build_request(_CHAT, tools=_tools({}), stop_strings=["zq", "d"], resume=resume)

    yield "8 million messages", _nested([2], b"\n\0" * 8_000_000)
    yield "a wide prompt", build_request(_wide_text())
    yield "a schema of objects", build_request("a", json_schema=f'{{"allOf":[{"{}," * 190_000}1]}}')
    yield "a long resumed text", resumed("", " information")
    yield (
        "a long resumed call",
        resumed('<tool_call>{"name": "f", "arguments": {"a": "', " development"),
    )


def _verify_calls() -> Iterator[tuple[str, list[Message | bytes]]]:
    yield "8 million stop strings", [_nested([1, 5], b"\x1a\0" * 8_000_000)]
    yield (
        "2 million ids",
        [VerifyRequest(start=VerifyStart(prompt_token_ids=[100_000] * 2_000_000))],
    )
    for field in ("grammar", "cache_salt"):
        start: Any = {"prompt_token_ids": [1], field: _wide_text()}
        yield f"a wide {field}", [VerifyRequest(start=start)]
    opening = VerifyRequest(start=VerifyStart(prompt_token_ids=[1]))
    yield "2 million nodes", [opening, VerifyRequest(window=Window(token_ids=[1] * 2_000_000))]


def _batch_messages() -> Iterator[tuple[str, Message | bytes]]:
    def windows(count: int, size: int) -> Message:
        batch: Any = {
            "ids": range(count),
            "positions": [0] * count,
            "max_waits": [0] * count,
            "sizes": [size] * count,
            "token_ids": [1] * count * size,
            "parents": [-1] * count * size,
            "confidences": [1] * count * size,
        }
        return VerifyBatchRequest(windows=batch)

    def starts(count: int, **fields: Any) -> Message:
        entries: Any = [{"id": number, "start": _START, **fields} for number in range(count)]
        return VerifyBatchRequest(starts=entries)

    yield "8 million starts", b"\x1a\0" * 8_000_000
    yield "1,024 starts", starts(1024)
    yield "1,024 starts with baggage", starts(1024, metadata={"baggage": ",".join(["a=b"] * 180)})
    yield "wide metadata", starts(1, metadata={"baggage": _wide_text()})
    yield "2 million cancellations", VerifyBatchRequest(cancelled=range(2_000_000))
    yield "2,700 windows of 256 twins", windows(2700, 256)
    yield "a window of 690,000 nodes", windows(1, 690_000)


def _call(address: str, method: str, messages: list[bytes]) -> str:
    with transport.channel(address) as channel:
        rpc: Any = channel.stream_stream(method)
        try:
            list(rpc(iter(messages)))
        except grpc.RpcError as error:
            return f"{error.code().name}, {str(error.details())[:50]}"
    return "OK"


def _cases(probe: Probe, tokenizer: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    def rpc(address: str, method: str, messages: list[Message | bytes]) -> Callable[[], object]:
        data = [each if isinstance(each, bytes) else each.SerializeToString() for each in messages]
        return partial(_call, address, method, data)

    draft = probe.pair.draft.address
    verifier = probe.pair.verifier.address
    for name, body in _http_bodies():
        yield f"HTTP: {name}", partial(probe.complete, body)
    for name, route, body in _bodies_of_other_routes():
        yield f"HTTP: {name}", partial(probe.status_of, route, body)
    for name, request in _generate_requests(tokenizer):
        yield f"Generate: {name}", rpc(draft, f"/{GENERATION_SERVICE}/Generate", [request])
    for name, messages in _verify_calls():
        yield f"Verify: {name}", rpc(verifier, f"/{VERIFIER_SERVICE}/Verify", messages)
    for name, message in _batch_messages():
        yield f"VerifyBatch: {name}", rpc(verifier, f"/{VERIFIER_SERVICE}/VerifyBatch", [message])


def _longest_pause(events: Iterator[object], done: threading.Event) -> float:
    times = [time.monotonic()]
    while not done.is_set():
        next(events)
        times.append(time.monotonic())
    return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)


def _health_checks(probe: Probe) -> Iterator[None]:
    while (status := probe.status_of("/health")) == 200:
        time.sleep(_HEALTH_INTERVAL_SECONDS)
        yield
    raise RuntimeError(f"/health answered {status}")


def _cap_memory(probe: Probe) -> None:
    """Caps each process anew, since threads keep the address space that earlier messages reserved."""
    for service in (probe.pair.draft, probe.pair.verifier):
        for process in with_children(service.process.pid):
            with suppress(psutil.NoSuchProcess):
                cap = process.memory_info().data + _CAP_BYTES
                process.rlimit(psutil.RLIMIT_DATA, (cap, psutil.RLIM_INFINITY))


def run() -> Findings:
    """Each hostile message, under a cap on memory and beside another stream and health checks."""
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    with (
        probing(tokenizer, cache_mib=128) as probe,
        Client(probe.pair.draft.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        # The first grammar starts the processes that try grammars.
        probe.complete(body_of(messages=_CHAT, guided_regex="a"))
        for name, action in _cases(probe, tokenizer):
            _cap_memory(probe)
            done = threading.Event()
            with closing(client.stream("a", ignore_eos=True)) as stream:
                next(stream)
                watchers = [
                    threads.submit(_longest_pause, events, done)
                    for events in (stream, _health_checks(probe))
                ]
                try:
                    cost = probe.cost_of(action)
                finally:
                    done.set()
                pauses = [watcher.result() for watcher in watchers]
            is_cheap = (
                cost.seconds < _MAX_SECONDS and max(cost.draft_mb, cost.verifier_mb) < _MAX_MB
            )
            line = f"{name:<40}stream {pauses[0]:.2f} s  health {pauses[1]:.2f} s {cost}"
            yield line, is_cheap and max(pauses) < _MAX_PAUSE_SECONDS
