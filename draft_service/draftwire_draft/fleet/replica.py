"""One address that leads to a verifier, or to a proxy before several."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import grpc

from draftwire.credentials import Credentials
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub

# GetModelInfo is answered even during a pass, so a slow answer means trouble.
_POLL_TIMEOUT = 3.0
# A tokenizer's files can have tens of megabytes.
_TOKENIZER_TIMEOUT = 60.0
# A model counts as present for several polls after it was last seen.
_REMEMBERED_SECONDS = 8.0


class Replica:
    """A channel to one verifier address, and what was last learned through it.

    Behind a proxy each answer can come from a different verifier. So a model counts as present for
    a while after it was seen, and a failure only makes the address the last choice.
    """

    def __init__(self, name: str, channel: grpc.aio.Channel, credentials: Credentials) -> None:
        self.name = name
        self.channel = channel
        self.credentials = credentials
        self.stub: Any = VerifierServiceStub(channel)
        # The streams that this draft service has open here.
        self.streams = 0
        # Whether something has failed since its last answer.
        self.suspect = False
        self._foreign_streams = 0
        # Each model's last description and its time, by fingerprint.
        self._seen: dict[str, tuple[pb.GetModelInfoResponse, float]] = {}

    @property
    def load(self) -> int:
        """Our open streams, plus those that other draft services had at the last poll."""
        return self.streams + self._foreign_streams

    @property
    def models(self) -> dict[str, pb.GetModelInfoResponse]:
        """The models that it has reported lately, by fingerprint."""
        oldest = time.monotonic() - _REMEMBERED_SECONDS
        return {fingerprint: info for fingerprint, (info, at) in self._seen.items() if at > oldest}

    def saw(self, info: pb.GetModelInfoResponse) -> None:
        """Records a healthy answer to a poll."""
        self._seen = {fingerprint: self._seen[fingerprint] for fingerprint in self.models}
        self._seen[info.fingerprint] = info, time.monotonic()
        self._foreign_streams = max(0, info.open_streams - self.streams)
        self.suspect = False

    async def ask(self) -> pb.GetModelInfoResponse:
        """Calls `GetModelInfo`."""
        info: pb.GetModelInfoResponse = await self.stub.GetModelInfo(
            pb.GetModelInfoRequest(), timeout=_POLL_TIMEOUT, metadata=self.credentials.metadata()
        )
        return info

    async def tokenizer_files(self, fingerprint: str) -> dict[str, bytes] | None:
        """Downloads the tokenizer. Returns None if a proxy chose a verifier with another model."""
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
