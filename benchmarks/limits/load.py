"""Ordinary requests that are very many, very large, or all at once."""

from __future__ import annotations

import asyncio
import random
import resource
import statistics
import string
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks import tiny
from benchmarks.limits.probe import Findings, Probe, body_of, memory_mb, probing
from draftwire.address import Address
from draftwire_cli.pair import Service

_TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
_WARM_UP_REQUESTS = 4_000
_REQUESTS = 20_000
_ROUND = 4_000
_CLIENTS = 8
# The router remembers up to 65,536 conversations, at about 200 bytes each. The rest is for noise.
_MAX_BYTES_A_REQUEST = 500
_LONG_REPLY_TOKENS = 20_000
_MAX_LONG_REPLY_MB = 60
# Ten times the work may take this many times as long, which allows for noise.
_MAX_SLOWDOWN = 15
_BURST = 1_500
_MAX_REFUSAL_SECONDS = 3.0


def _words(rng: random.Random, count: int) -> list[str]:
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))) for _ in range(count)]


def _send_varied(probe: Probe, number: int) -> int | str:
    rng = random.Random(number)
    text = " ".join(_words(rng, 10))
    kinds: list[dict[str, Any]] = [
        {"max_tokens": 1000, "ignore_eos": True, "stream": True},
        {"guided_regex": f"(a{number}"},
        {"guided_regex": f"a{number}"},
        {"temperature": -1},
        {"stream": True, "n": 2},
        {"stop": _words(rng, 2), "logprobs": True},
        {"unknown": 1},
        {"prediction": {"content": text}},
        {"max_draft_tokens": 2, "logit_bias": {rng.randrange(50): 1}, "top_p": 0.9},
        {"max_draft_tokens": 0, "cache_salt": str(number)},
    ]
    kind = number % len(kinds)
    body = body_of(messages=[{"role": "user", "content": text}], **{"max_tokens": 3} | kinds[kind])
    if kind:
        return probe.complete(body)
    with probe.connection() as connection:
        connection.request("POST", "/v1/chat/completions", body)
        # Some clients leave at once, and the others when their stream has begun.
        if rng.random() < 0.5:
            connection.getresponse().close()
    return "cancelled"


def _heap_mb(service: Service) -> float:
    """Leaves out mapped files, since the kernel can drop their pages and so hide a leak."""
    return memory_mb(service, "RssAnon") + memory_mb(service, "VmSwap")


def memory() -> Findings:
    """The size of each service's processes over varied requests, with caches that fill in warm-up."""
    tokenizer = tiny.character_tokenizer()
    tokenizer.chat_template = _TEMPLATE
    with (
        probing(tokenizer, cache_mib=2, with_draft_model=True) as probe,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        send = partial(_send_varied, probe)
        services = (probe.pair.draft, probe.pair.verifier)
        list(clients.map(send, range(-_WARM_UP_REQUESTS, 0)))
        before = list(map(_heap_mb, services))
        yield f"after warm-up: draft {before[0]:.1f} MB, verifier {before[1]:.1f} MB", True
        for first in range(0, _REQUESTS, _ROUND):
            outcomes = Counter(clients.map(send, range(first, first + _ROUND)))
            sizes = list(map(_heap_mb, services))
            line = f"after {first + _ROUND}: draft {sizes[0]:.1f} MB, verifier {sizes[1]:.1f} MB"
            yield f"{line}  {dict(outcomes)}", outcomes.keys() == {200, 400, "cancelled"}
        for service, old, new in zip(services, before, sizes, strict=True):
            grown = 1e6 * (new - old) / _REQUESTS
            yield f"{service.name}: {grown:.0f} bytes a request", grown < _MAX_BYTES_A_REQUEST


def growth() -> Findings:
    """Time and memory at a usual size and at ten times it, in replies that are not streamed."""
    rng = random.Random(0)

    def body(prompt: int = 100, reply: int = 200, choices: int = 1, stops: int = 0) -> bytes:
        return body_of(
            prompt="".join(rng.choices(string.ascii_lowercase, k=prompt)),
            max_tokens=reply,
            n=choices,
            stop=[word * 2 for word in _words(rng, stops)],
            ignore_eos=True,
            max_draft_tokens=0,
        )

    with probing(tiny.character_tokenizer(), cache_mib=64) as probe:
        probe.complete(body())
        for name, usual in {"prompt": 1000, "reply": 500, "choices": 8, "stops": 6}.items():
            small, large = (
                probe.cost_of(partial(probe.complete, body(**{name: size})))
                for size in (usual, 10 * usual)
            )
            yield f"{name:<8}{usual:>6} {small}", small.outcome == 200
            is_linear = large.seconds < _MAX_SLOWDOWN * small.seconds
            yield f"{name:<8}{10 * usual:>6} {large}", large.outcome == 200 and is_linear
        cost = probe.cost_of(partial(probe.complete, body(reply=_LONG_REPLY_TOKENS)))
        is_small = cost.draft_mb + cost.verifier_mb < _MAX_LONG_REPLY_MB
        yield f"{'reply':<8}{_LONG_REPLY_TOKENS:>6} {cost}", cost.outcome == 200 and is_small


async def _stream(address: Address, prompt: list[int]) -> tuple[str, float]:
    """Returns a streamed completion's status and seconds. A client library would cost too much CPU."""
    body = body_of(prompt=prompt, max_tokens=100, ignore_eos=True, stream=True)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {len(body)}"
    began = time.monotonic()
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(f"{head}\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    status = reply.split()[1].decode()
    is_cut_off = status == "200" and b"[DONE]" not in reply
    return "cut off" if is_cut_off else status, time.monotonic() - began


def burst() -> Findings:
    """1,500 streamed requests at once, of which the verifier has room for 320."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def send_all(address: Address) -> list[tuple[str, float]]:
        return await asyncio.gather(*map(partial(_stream, address), tiny.random_prompts(_BURST, 0)))

    with probing(tiny.character_tokenizer(), cache_mib=64) as probe:
        seconds_by_status = defaultdict(list)
        for status, seconds in asyncio.run(send_all(Address.parse(probe.http_address))):
            seconds_by_status[status].append(seconds)
    for status, times in seconds_by_status.items():
        median = statistics.median(times)
        line = f"{status}: {len(times)} requests, median {median:.1f} s, slowest {max(times):.1f} s"
        yield line, status == "200" or (status == "429" and max(times) < _MAX_REFUSAL_SECONDS)
