"""TLS, mutual TLS and tokens on both hops."""

import asyncio
import logging

import grpc
import httpx2
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckResponse
from opentelemetry.metrics import NoOpMeter

from draftwire import AsyncClient, Credentials, transport
from draftwire.v1.verifier_pb2 import GetModelInfoRequest
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_cli.pair import free_address
from draftwire_engine.errors import StartupError
from draftwire_serving.access import Access
from draftwire_serving.config import DraftConfig
from draftwire_serving.listener import GENERATION_SERVICE
from tests.support.cluster import failure_of
from tests.support.services import eventually, health
from tests.support.tiny import PROMPT


def issue(folder, name="127.0.0.1"):
    """A new authority and one certificate, as the settings of a server and of a client."""
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    identity = authority.issue_cert(name)
    ca, cert, key = (str(folder / file) for file in ("ca.crt", "tls.crt", "tls.key"))
    authority.cert_pem.write_to_path(ca)
    identity.cert_chain_pems[0].write_to_path(cert)
    identity.private_key_pem.write_to_path(key)
    return (
        {"tls_cert": cert, "tls_key": key, "tls_client_ca": ca},
        {"tls_ca": ca, "client_cert": cert, "client_key": key},
    )


def for_verifier(settings):
    return {f"verifier_{name}": value for name, value in settings.items()}


async def outcome(address, **credentials):
    async with AsyncClient(address, Credentials(**credentials)) as client:
        try:
            await client.generate(PROMPT, max_tokens=2, timeout=20)
        except grpc.aio.AioRpcError as error:
            return error.code().name
    return "OK"


async def test_both_hops_take_only_the_right_certificate_and_token(cluster, tmp_path):
    (inner, inner_client), (outer, outer_client) = (
        issue(tmp_path / "a", "v.test"),
        issue(tmp_path / "b"),
    )
    inner_client |= {"tls_name": "v.test", "token": "inner"}
    verifier = await cluster.verifier(token="inner", **inner)
    draft = await cluster.draft(verifier, token="outer", **outer, **for_verifier(inner_client))

    right = {**outer_client, "token": "outer"}
    stranger = {name: inner_client[name] for name in ("client_cert", "client_key")}
    assert await outcome(draft.address, **right) == "OK"
    assert await outcome(draft.address, **outer_client) == "UNAUTHENTICATED"
    assert await outcome(draft.address, **right | {"token": "inner"}) == "UNAUTHENTICATED"
    for wrong in (
        {"token": "outer"},
        {"token": "outer", "tls_ca": outer_client["tls_ca"]},
        right | stranger,
        right | {"tls_ca": inner_client["tls_ca"]},
        right | {"tls_name": "other.test"},
    ):
        assert await outcome(draft.address, **wrong) == "UNAVAILABLE", wrong

    for credentials, code in ((inner_client, "UNAUTHENTICATED"), (outer_client, "UNAVAILABLE")):
        async with transport.async_channel(verifier.address, Credentials(**credentials)) as channel:
            stub = VerifierServiceStub(channel)
            assert (await failure_of(stub.GetModelInfo(GetModelInfoRequest()))).code().name == code
            assert (await stub.Verify().code()).name == code
    with pytest.raises(StartupError, match=r"UNAUTHENTICATED.*--verifier-token"):
        await cluster.draft(verifier, **for_verifier(inner_client | {"token": "outer"}))


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        ("another authority", "signed by an authority in --verifier-tls-ca?"),
        ("another name", "or the one in --verifier-tls-name?"),
        ("no TLS on the caller", "need --verifier-tls or --verifier-client-cert?"),
        ("no certificate on the caller", "--verifier-client-cert?"),
        ("no TLS on the verifier", "answers without TLS"),
    ],
)
async def test_a_start_with_wrong_tls_settings_says_so(cluster, tmp_path, caplog, mistake, hint):
    server, client = issue(tmp_path / "a")
    _, stranger = issue(tmp_path / "b")
    server, client = {
        "another authority": (server, client | {"tls_ca": stranger["tls_ca"]}),
        "another name": (server, client | {"tls_name": "other.test"}),
        "no TLS on the caller": (server, {}),
        "no certificate on the caller": (server, {"tls_ca": client["tls_ca"]}),
        "no TLS on the verifier": ({}, client),
    }[mistake]
    verifier = await cluster.verifier(**server)
    http = free_address()
    start = asyncio.create_task(
        cluster.draft(verifier_address=verifier.address, http=http, **for_verifier(client))
    )
    try:
        await eventually(
            lambda: any(r.levelno == logging.WARNING and hint in r.message for r in caplog.records)
        )
        async with httpx2.AsyncClient() as probe:
            answer = await probe.get(f"http://{http}/health")
    finally:
        start.cancel()
        await asyncio.wait([start])
    assert answer.status_code == 503
    assert "waiting for a verifier" in answer.json()["error"]["message"]


async def test_tokens_and_certificates_are_renewed_without_a_restart(cluster, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_bytes(b"\xef\xbb\xbfold\r\n\r\nkept\r\n")
    server, client = issue(tmp_path)
    verifier = await cluster.verifier(**server)
    draft = await cluster.draft(verifier, token_file=str(tokens), **for_verifier(client))
    assert await health(draft.address, GENERATION_SERVICE) == HealthCheckResponse.SERVING
    assert await outcome(draft.address, token="old") == "OK"

    (before,) = draft.fleet.replicas
    tokens.write_text("kept\nnew\n")
    issue(tmp_path)
    await eventually(
        lambda: any(replica.models for replica in draft.fleet.replicas if replica is not before)
    )
    verifier.network.reset()
    outcomes = [await outcome(draft.address, token=token) for token in ("old", "kept", "new")]
    assert outcomes == ["UNAUTHENTICATED", "OK", "OK"]

    tokens.write_text("")  # as in the middle of a write; it must not open the service
    await asyncio.sleep(1.05)
    assert await outcome(draft.address) == "UNAUTHENTICATED"
    assert await outcome(draft.address, token="new") == "OK"


@pytest.mark.parametrize(
    ("address", "settings", "warns"),
    [
        *((address, {}, True) for address in ("0.0.0.0:1", "[::]:1", "host.test:1", ":1")),
        *((address, {}, False) for address in ("127.0.0.2:1", "[::1]:1", "localhost:1", "unix:a")),
        ("0.0.0.0:1", {"token": "a"}, False),
        ("0.0.0.0:1", {"behind_mesh": True}, False),
    ],
)
def test_an_open_listener_warns(caplog, address, settings, warns):
    Access(DraftConfig(**settings), NoOpMeter("")).warn_if_open(address)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * warns


def test_unusable_secrets_are_refused_at_start_and_never_shown(tmp_path):
    (server, _), (other, _) = issue(tmp_path / "a"), issue(tmp_path / "b")
    (tmp_path / "empty").touch()
    for settings, complaint in (
        (server | {"tls_key": other["tls_key"]}, "not a PEM certificate and its plain key"),
        (server | {"tls_client_ca": server["tls_key"]}, "holds no PEM certificate"),
        ({"token_file": str(tmp_path / "empty")}, "holds no token"),
        ({"token": "a secret"}, "no spaces"),
        ({"token": ""}, "not empty"),
    ):
        with pytest.raises(StartupError, match=complaint):
            Access(DraftConfig(**settings), NoOpMeter(""))
    assert "secret" not in repr(DraftConfig(token="secret", verifier_token="secret"))
