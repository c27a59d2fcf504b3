"""An error keeps its field, its reason and its leave to retry across a real gRPC call."""

import grpc
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from draftwire import transport
from draftwire.errors import InvalidFieldError, Reason, RequestError

DETAILS = "grpc-status-details-bin"
INVALID = grpc.StatusCode.INVALID_ARGUMENT


async def failure_with(code, message, trailers):
    """Returns what a caller catches when a server aborts with these."""

    async def abort(request, context):
        await context.abort(code, message, trailers)

    server = grpc.aio.server()
    methods = {"Fail": grpc.unary_unary_rpc_method_handler(abort)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with transport.async_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await channel.unary_unary("/Test/Fail")(b"")
    finally:
        await server.stop(None)
    return caught.value


async def round_trip(error):
    return RequestError.from_rpc(await failure_with(error.code, str(error), error.trailers()))


def details(message, domain):
    """The trailers of a peer that sends only `ErrorInfo`."""
    status = Status(code=INVALID.value[0], message=message)
    status.details.add().Pack(ErrorInfo(reason=INVALID.name, domain=domain))
    return ((DETAILS, status.SerializeToString()),)


async def test_a_field_and_its_reason_survive_two_hops():
    sent = InvalidFieldError("chat", "too long: a secret", Reason.CONTEXT_LENGTH_EXCEEDED)
    received = await round_trip((await round_trip(sent)).relayed_from("verifier"))
    assert isinstance(received, InvalidFieldError)
    assert (received.field, received.problem) == ("chat", "too long: a secret")
    assert received.reason == Reason.CONTEXT_LENGTH_EXCEEDED
    assert str(received) == "verifier: chat: too long: a secret"
    assert received.for_logs == "chat"


@pytest.mark.parametrize("retry_after", [None, 0, 1.5])
async def test_leave_to_retry_survives_even_when_the_delay_is_zero(retry_after):
    received = await round_trip(RequestError(grpc.StatusCode.UNAVAILABLE, "stopping", retry_after))
    assert received.code == grpc.StatusCode.UNAVAILABLE
    assert received.reason == "UNAVAILABLE"
    assert received.retry_after == retry_after


async def test_a_huge_complaint_keeps_its_status():
    received = await round_trip(InvalidFieldError("f" * 10**5, "p" * 10**5))
    assert received.code == INVALID
    assert received.field == "f" * 128


async def test_a_huge_complaint_in_wide_characters_keeps_its_status():
    for _ in range(20):  # gRPC drops trailers over its soft limit at random
        received = await round_trip(InvalidFieldError("text", "\N{GRINNING FACE}" * 10**4))
        assert received.field == "text"


async def test_an_old_peer_names_no_field_and_its_message_stays_out_of_the_logs():
    message = "text: a secret"
    failure = await failure_with(INVALID, message, details(message, "draftwire"))
    received = RequestError.from_rpc(failure)
    assert type(received) is RequestError
    assert received.code == INVALID
    assert str(received) == message
    assert "secret" not in received.for_logs


@pytest.mark.parametrize(
    "trailers",
    [(), details("no", "proxy.test"), ((DETAILS, b"\xff"),)],
    ids=["bare", "foreign", "garbled"],
)
async def test_a_status_that_draftwire_did_not_make_is_not_a_request_error(trailers):
    assert RequestError.from_rpc(await failure_with(INVALID, "no", trailers)) is None
