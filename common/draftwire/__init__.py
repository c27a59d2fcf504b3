"""Clients and stubs for Draftwire. Importing this package never imports torch."""

from draftwire.client import AsyncClient, Client
from draftwire.credentials import Credentials
from draftwire.messages import Prompt, Reply, build_request
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, Resume
from draftwire.v1.options_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    SamplingOptions,
    SpeculationOptions,
    StoppingOptions,
)

__all__ = [
    "FINISH_REASON_LENGTH",
    "FINISH_REASON_STOP",
    "AsyncClient",
    "Client",
    "Credentials",
    "GenerateRequest",
    "GenerateResponse",
    "Prompt",
    "Reply",
    "Resume",
    "SamplingOptions",
    "SpeculationOptions",
    "StoppingOptions",
    "build_request",
]
