"""The gRPC settings, by their behaviour."""

import asyncio
import socket
import struct
import time

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from draftwire import transport
from draftwire_draft import server as draft_server
from draftwire_engine.errors import StartupError
from draftwire_serving.listener import GENERATION_SERVICE, VERIFIER_SERVICE
from tests.support.passes import passes_held
from tests.support.services import draft_config, eventually, health
from tests.support.tiny import PROMPT

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
SETTINGS, PING, GOAWAY = 4, 6, 7


@pytest.mark.parametrize("flag", ["listen", "health_listen", "metrics_listen"])
async def test_a_second_server_on_a_port_fails(pair, flag):
    with pytest.raises(StartupError, match="in use"):
        async with draft_server.running(draft_config(None, **{flag: pair.draft.address})):
            pass


def ping_replies(address, pings):
    """Speaks just enough HTTP/2 to ping, as a proxy does on an idle connection."""

    def frame(kind, payload=b"", flags=0):
        return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, 0) + payload

    host, port = address.split(":")
    with (
        socket.create_connection((host, int(port)), timeout=10) as peer,
        peer.makefile("rb") as incoming,
    ):
        peer.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS) + frame(SETTINGS, flags=1)
        )
        for answered in range(pings):
            time.sleep(0.6)
            peer.sendall(frame(PING, bytes(8)))
            while (header := incoming.read(9))[3:5] != bytes([PING, 1]):
                if not header or header[3] == GOAWAY:
                    return answered
                incoming.read(int.from_bytes(header[:3]))
            incoming.read(8)
    return pings


async def test_keepalive_pings_are_welcome_where_a_default_server_hangs_up(pair):
    default = grpc.aio.server()
    port = default.add_insecure_port("127.0.0.1:0")
    await default.start()
    addresses = (pair.verifier.address, f"127.0.0.1:{port}")
    ours, theirs = await asyncio.gather(
        *(asyncio.to_thread(ping_replies, address, 6) for address in addresses)
    )
    await default.stop(0)
    assert ours == 6 > theirs


async def test_health_and_new_requests_are_answered_during_a_three_second_pass(pair):
    with passes_held(pair.verifier) as held:
        reply = asyncio.create_task(pair.client.generate(PROMPT, max_tokens=2, ignore_eos=True))
        await eventually(held.is_set)
        for _ in range(6):
            assert await health(pair.verifier.address, VERIFIER_SERVICE) == SERVING
            assert await health(pair.draft.address, GENERATION_SERVICE) == SERVING
            await asyncio.sleep(0.5)
        second = pair.client.stream(PROMPT)
        assert (await anext(second)).HasField("start")
        await second.aclose()
        assert not reply.done()
    assert len((await reply).token_ids) == 2


async def test_reflection_describes_both_services(pair):
    for address, service in (
        (pair.draft.address, GENERATION_SERVICE),
        (pair.verifier.address, VERIFIER_SERVICE),
    ):
        requests = [
            ServerReflectionRequest(list_services=""),
            ServerReflectionRequest(file_containing_symbol=service),
        ]
        async with transport.async_channel(address) as channel:
            listing, file = [
                r async for r in ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
            ]
        assert {service, "grpc.health.v1.Health"} <= {
            s.name for s in listing.list_services_response.service
        }
        assert (
            service.rpartition(".")[2].encode()
            in file.file_descriptor_response.file_descriptor_proto[0]
        )
