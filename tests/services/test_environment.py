"""What a machine may do to a service: proxies, IPv6, silent connections and an unread log."""

import asyncio
import fcntl
import logging
import os
import re
import resource
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import grpc
import httpx2
import pytest
from click.testing import CliRunner

from draftwire import Client, transport
from draftwire.address import Address
from draftwire.errors import RequestError
from draftwire.proxies import proxy_variable
from draftwire_cli import process
from draftwire_cli.main import main
from draftwire_cli.pair import free_address
from draftwire_draft.api.http import server as http_server
from draftwire_draft.fleet.discovery import Discovery
from draftwire_draft.fleet.fleet import Fleet
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from draftwire_serving.tasks import in_background
from draftwire_serving.telemetry import export
from draftwire_serving.telemetry.logs import NonBlockingHandler
from tests.support.programs import wait_for
from tests.support.services import (
    draft_config,
    eventually,
    running_verifier,
    serve,
    verifier_config,
)
from tests.support.tiny import PROMPT

HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"


@pytest.fixture
def environment():
    """The process's variables without any that are about proxies, restored afterwards."""
    before = dict(os.environ)
    for name in before:
        if name.lower().endswith("_proxy"):
            del os.environ[name]
    yield os.environ
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def proxied(environment):
    """Sets http_proxy to a proxy that refuses everything. Yields the requests that it has had."""
    requests = []

    class Refuser(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuser) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        environment["http_proxy"] = f"http://me:secret@127.0.0.1:{proxy.server_address[1]}"
        yield requests
        proxy.shutdown()


@pytest.mark.parametrize(
    ("target", "authority", "is_proxied"),
    [
        *((local, None, False) for local in ("127.0.0.2:1", "LOCALHOST:1", "[::1]:1", "0.0.0.0:1")),
        *((local, None, False) for local in ("dns:///localhost:1", "localhost", "unix:/a")),
        ("ipv4:127.0.0.1:1,127.0.0.1:2", None, False),
        ("[::ffff:127.0.0.1]:1", None, False),
        ("draft.example:1", None, True),
        ("dns:///draft.svc:1", None, False),
        ("192.0.2.1:1", None, True),
        ("192.0.2.1:1", "verifier.svc:1", False),
        ("198.51.100.7:1", None, False),
    ],
)
def test_which_targets_are_proxied(environment, target, authority, is_proxied):
    assert proxy_variable(target, authority) is None
    environment.update(https_proxy="http://proxy.example", no_proxy=".svc, 198.51.100.0/24")
    assert proxy_variable(target, authority) == ("https_proxy" if is_proxied else None)


def test_a_failure_through_a_proxy_says_so_without_its_password(proxied):
    with Client("draft.invalid:1") as client, pytest.raises(grpc.RpcError) as caught:
        client.generate("a")
    assert proxied[0].startswith("CONNECT draft.invalid:1")
    assert "draft.invalid:1 go through the proxy in http_proxy" in caught.value.__notes__[0]
    output = CliRunner().invoke(main, ["generate", "--address=draft.invalid:1", "a"]).output
    assert "the proxy in http_proxy" in output
    assert "secret" not in output


async def test_a_draft_service_that_reaches_no_verifier_names_the_proxy(proxied, monkeypatch):
    async def endpoints(discovery):
        return {("verifier.invalid:1", None)}

    monkeypatch.setattr(Discovery, "endpoints", endpoints)
    fleet = Fleet(draft_config(None), time.monotonic)
    async with in_background(fleet.run(build_processor=None)):
        await eventually(lambda: proxied)
        with pytest.raises(RequestError) as caught:
            fleet.fingerprints_named("a")
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE
    assert "verifier.invalid:1 go through the proxy in http_proxy" in str(caught.value)
    assert "secret" not in str(caught.value)


async def test_a_client_reaches_loopback_past_a_proxy(pair, proxied):
    with Client(pair.draft.address) as client:
        reply = await asyncio.to_thread(client.generate, PROMPT, max_tokens=1)
    assert (len(reply.token_ids), proxied) == (1, [])


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "{}"), ({"NO_PROXY": "a.example"}, "a.example,{}"), ({"no_proxy": "*"}, "*")],
)
def test_libraries_are_told_not_to_proxy_loopback(proxied, given, expected):
    os.environ.update(given)
    process.exempt_loopback_from_proxies()
    assert os.environ["no_proxy"] == expected.format("localhost,127.0.0.1,127.0.0.0/8,::1")


@contextmanager
def serve_command(target, *launcher, **options):
    address, http = free_address(), free_address()
    flags = [f"--target-model={target}", f"--listen={address}", f"--http={http}", "--threads=1"]
    command = [*launcher, sys.executable, "-m", "draftwire_cli", "serve", *flags]
    with subprocess.Popen(command, **options) as served:
        try:
            with transport.channel(address) as channel:
                wait_for(lambda: served.poll() or health_of(channel, GENERATION_SERVICE), 120)
            assert served.poll() is None
            yield address, Address.parse(http)
        finally:
            served.terminate()
    assert served.returncode == 0


def status_line(host, port):
    with socket.create_connection((host, port), timeout=5) as connection:
        connection.sendall(HEALTH)
        return connection.recv(12)


@pytest.mark.slow
def test_serve_works_with_a_proxy_a_full_log_pipe_and_few_files(target, proxied):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 300
    limited = ["sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh"]
    unread, log = os.pipe()
    with ExitStack() as stack:
        for end in (unread, log):
            stack.callback(os.close, end)
        os.write(log, bytes(fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)))
        address, http = stack.enter_context(serve_command(target, *limited, stderr=log))
        for _ in range(200):
            stack.enter_context(socket.create_connection((http.host, http.port)))
        assert status_line(http.host, http.port) == b"HTTP/1.1 200"
        with Client(address) as client:
            for _ in range(5):
                assert client.generate(PROMPT, max_tokens=1, timeout=30).token_ids
    assert not proxied


@pytest.mark.slow
def test_serve_works_with_its_standard_streams_closed(target):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with serve_command(target, *closing) as (address, _), Client(address) as client:
        assert client.generate(PROMPT, max_tokens=1).token_ids


def log(handler, message, level=logging.INFO):
    handler.handle(logging.makeLogRecord({"msg": message, "levelno": level}))


def test_lines_that_nobody_reads_are_dropped_and_counted():
    reading, writing = os.pipe()
    handler = NonBlockingHandler(writing, backlog_bytes=10_000)
    for number in range(5000):
        log(handler, f"{number:099}", logging.ERROR)
    assert handler.dropped > 4000

    with os.fdopen(reading) as lines:
        written = [int(next(lines)) for _ in range(5000 - handler.dropped)]
        assert written == list(range(len(written)))
        assert next(lines).startswith(f"{handler.dropped} log lines were dropped")
    before = handler.dropped
    log(handler, "to a reader that has gone")
    wait_for(lambda: handler.dropped == before + 1)
    os.close(writing)


def test_a_forked_child_writes_its_own_lines():
    script = """
import logging, os
from draftwire_cli import process
process.prepare("info")
logging.error("parent")
if os.fork() == 0:
    logging.error("child")
    logging.shutdown()
    os._exit(0)
os.wait()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.findall(r"root: (\w+)", result.stderr) == ["parent", "child"]


@pytest.mark.parametrize("opening", [b"", HEALTH[:20], HEALTH + HEALTH[:20]])
async def test_a_connection_whose_headers_never_end_is_closed(cluster, monkeypatch, opening):
    monkeypatch.setattr(http_server, "HEADER_SECONDS", 0.2)
    draft = await cluster.draft(await cluster.verifier(), http="127.0.0.1:0")
    http = Address.parse(draft.http_address)
    reader, writer = await asyncio.open_connection(http.host, http.port)
    async with asyncio.timeout(10):
        if opening.startswith(HEALTH):
            writer.write(HEALTH)
            await reader.readuntil(b"\r\n\r\n")
            # Between requests, the longer limit for idle connections applies.
            await asyncio.sleep(0.4)
            assert not reader.at_eof()
        writer.write(opening.removeprefix(HEALTH))
        assert await reader.read() == b""
    writer.close()


async def test_a_slow_body_is_not_taken_for_slow_headers(cluster, monkeypatch):
    monkeypatch.setattr(http_server, "HEADER_SECONDS", 0.2)
    draft = await cluster.draft(await cluster.verifier(), http="127.0.0.1:0")
    http = Address.parse(draft.http_address)
    reader, writer = await asyncio.open_connection(http.host, http.port)
    body = b'{"prompt": "a", "max_tokens": 1}'
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n")
    writer.write(b"content-length: %d\r\n\r\n" % len(body))
    await asyncio.sleep(0.4)
    writer.write(body)
    assert await reader.read(12) == b"HTTP/1.1 200"
    writer.close()


@pytest.mark.slow
async def test_a_grpc_connection_that_sends_nothing_is_closed(pair):
    address = Address.parse(pair.draft.address)
    reader, writer = await asyncio.open_connection(address.host, address.port)
    async with asyncio.timeout(3 * transport.HANDSHAKE_SECONDS):
        await reader.read()
    assert reader.at_eof()
    writer.close()


@pytest.mark.parametrize("has_ipv6", [True, False])
async def test_the_ipv6_wildcard_serves_every_family(cluster, monkeypatch, has_ipv6):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    draft = await cluster.draft(await cluster.verifier(), http="[::]:0", listen="[::]:0")
    http_port = Address.parse(draft.http_address).port
    for host in ("127.0.0.1", "::1") if has_ipv6 else ("127.0.0.1",):
        assert await asyncio.to_thread(status_line, host, http_port) == b"HTTP/1.1 200"
        with transport.channel(str(Address(host, Address.parse(draft.address).port))) as channel:
            assert await asyncio.to_thread(health_of, channel, GENERATION_SERVICE)


async def test_the_advertised_length_is_what_the_cache_can_hold(target):
    async with (
        serve(target, cache_size=6 * 8192, http="127.0.0.1:0") as services,
        httpx2.AsyncClient(base_url=f"http://{services.draft.http_address}/v1") as http,
    ):
        (card,) = (await http.get("/models")).json()["data"]
        assert card["max_model_len"] == 96
        body = {"prompt": PROMPT, "max_tokens": 96 - len(PROMPT), "ignore_eos": True}
        assert (await http.post("/completions", json=body)).json()["usage"]["total_tokens"] == 96


@pytest.mark.parametrize("has_ipv6", [True, False])
async def test_metrics_count_dropped_lines_and_close_silent_connections(
    target, monkeypatch, has_ipv6
):
    has_ipv6 &= socket.has_dualstack_ipv6()
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    monkeypatch.setattr(export._ScrapeHandler, "timeout", 0.5)
    closed = NonBlockingHandler(None)
    monkeypatch.setattr(logging.getLogger(), "handlers", [closed])
    log(closed, "lost")
    wait_for(lambda: closed.dropped)
    port = Address.parse(free_address()).port
    config = verifier_config(target, metrics_listen=f"[::]:{port}")
    async with running_verifier(config), httpx2.AsyncClient() as http:
        for host in ("127.0.0.1", "[::1]") if has_ipv6 else ("127.0.0.1",):
            metrics = (await http.get(f"http://{host}:{port}/metrics")).text
            assert re.search(r"^draftwire_logs_dropped_total\S* [1-9]", metrics, re.MULTILINE)
        with socket.create_connection(("127.0.0.1", port), timeout=10) as silent:
            assert await asyncio.to_thread(silent.recv, 1) == b""
