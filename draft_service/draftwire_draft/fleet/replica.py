"""One address that leads to a verifier, or to a proxy before several."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import grpc

from draftwire.credentials import Credentials
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub

_POLL_TIMEOUT, _TOKENIZER_TIMEOUT = 3.0, 60.0
_REMEMBERED_SECONDS = 8.0


class Replica:
    """Behind a proxy each answer comes from any verifier, so a model counts as there for a while
    after it was seen, and one failure only makes the address a last choice.
    """

    def __init__(self, name: str, channel: grpc.aio.Channel, credentials: Credentials) -> None:
        self.name, self.channel, self.credentials = name, channel, credentials
        self.stub: Any = VerifierServiceStub(channel)
        self.streams = 0
        self.suspect = False  # something failed since its last answer
        self._others = 0  # the streams of other draft services
        self._seen: dict[str, tuple[pb.GetModelInfoResponse, float]] = {}

    @property
    def load(self) -> int:
        return self.streams + self._others

    @property
    def models(self) -> dict[str, pb.GetModelInfoResponse]:
        """By fingerprint."""
        oldest = time.monotonic() - _REMEMBERED_SECONDS
        return {fingerprint: info for fingerprint, (info, at) in self._seen.items() if at > oldest}

    def saw(self, info: pb.GetModelInfoResponse) -> None:
        self._seen = {fingerprint: self._seen[fingerprint] for fingerprint in self.models}
        self._seen[info.fingerprint] = info, time.monotonic()
        self._others, self.suspect = max(0, info.open_streams - self.streams), False

    async def ask(self) -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = await self.stub.GetModelInfo(
            pb.GetModelInfoRequest(), timeout=_POLL_TIMEOUT, metadata=self.credentials.metadata()
        )
        return info

    async def tokenizer_files(self, fingerprint: str) -> dict[str, bytes] | None:
        """None if a proxy chose a verifier with another model."""
        files: dict[str, bytes] = defaultdict(bytes)
        call = self.stub.GetTokenizer(
            pb.GetTokenizerRequest(),
            timeout=_TOKENIZER_TIMEOUT,
            metadata=self.credentials.metadata(),
        )
        async for chunk in call:
            if chunk.fingerprint != fingerprint:
                call.cancel()
                return None
            files[chunk.name] += chunk.data
        return files
