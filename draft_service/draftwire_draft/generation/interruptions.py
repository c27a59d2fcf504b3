"""The ways in which a verifier can let go of a generation, and which of them allow another try."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import grpc

from draftwire.errors import RequestError


class Cause(enum.StrEnum):
    BROKEN = "broken"  # the call or the verifier failed
    STALLED = "stalled"  # the verifier is silent, or stuck in a pass
    HANDED_OVER = "handed_over"  # the verifier is stopping
    BUSY = "busy"  # the verifier has no room
    OTHER_MODEL = "other_model"
    SLOW_CLIENT = "slow_client"  # the generation left until its client has caught up
    NO_BATCH_RPC = "no_batch_rpc"  # the verifier, or the mesh before it, knows only `Verify`


@dataclass(frozen=True)
class Interruption:
    """Why an attempt ended, when the generation can go on in another."""

    cause: Cause
    message: str
    code: grpc.StatusCode

    @staticmethod
    def stall(message: str) -> Interruption:
        return Interruption(Cause.STALLED, message, grpc.StatusCode.DEADLINE_EXCEEDED)


def classify(error: RequestError) -> Interruption | RequestError:
    """Returns a verifier's error as an interruption, or as it is if it would recur anywhere."""
    match error.code:
        case grpc.StatusCode.FAILED_PRECONDITION:
            cause = Cause.OTHER_MODEL
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            cause = Cause.BUSY
        case grpc.StatusCode.UNAVAILABLE:
            cause = Cause.BROKEN if error.retry_after is None else Cause.HANDED_OVER
        case _:
            return error
    return Interruption(cause, f"verifier: {error}", error.code)


def classify_rpc(failure: grpc.aio.AioRpcError) -> Interruption | RequestError:
    """Classifies the status of a whole call. One from gRPC or a proxy always allows another try."""
    if error := RequestError.from_rpc(failure):
        return classify(error)
    message = f"verifier: {failure.details()} ({failure.code().name})"
    return Interruption(Cause.BROKEN, message, failure.code())
