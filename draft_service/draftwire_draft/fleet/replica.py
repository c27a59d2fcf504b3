"""One address that leads to a verifier, or to a proxy before several."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import grpc

from draftwire.credentials import Credentials
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub

# GetModelInfo is answered even during a pass, so a slow answer means trouble.
POLL_TIMEOUT = 3.0
# A tokenizer's files can have tens of megabytes.
_TOKENIZER_TIMEOUT = 60.0
# A model counts as present for several polls after it was last seen.
REMEMBERED_SECONDS = 8.0


class Replica:
    """A channel to one verifier address, and what was last learned through it.

    Behind a proxy each answer can come from a different verifier. So a model counts as present for
    a while after it was seen, and a failure only makes the address the last choice.
    """

    def __init__(
        self,
        name: str,
        channel: grpc.aio.Channel,
        credentials: Credentials,
        clock: Callable[[], float] = time.monotonic,
        remembered_seconds: float = REMEMBERED_SECONDS,
    ) -> None:
        self.name = name
        self.channel = channel
        self.credentials = credentials
        self.stub: Any = VerifierServiceStub(channel)
        # The streams that this draft service has open here.
        self.streams = 0
        # Whether something has failed since its last answer.
        self.suspect = False
        # Whether two calls may reach different verifiers. gRPC itself balances the forms of address
        # that it resolves, and `ask` finds out about a proxy.
        self.is_balanced = "," in name or "://" in name
        # When it last refused VerifyBatch, if it ever has.
        self.refused_batch_at: float | None = None
        # A sentence for errors, if the channel goes through the environment's HTTP proxy.
        self.proxy_notice: str | None = None
        self._clock = clock
        self._remembered_seconds = remembered_seconds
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
        oldest = self._clock() - self._remembered_seconds
        return {fingerprint: info for fingerprint, (info, at) in self._seen.items() if at > oldest}

    @property
    def room(self) -> float:
        """The most further streams that it could take from us. It is infinite if that is unknown.

        Other draft services' streams are left out, since that count may be a poll old.
        """
        limits = [info.max_open_streams for info in self.models.values()]
        if self.is_balanced or not (limits and all(limits)):
            return math.inf
        return max(0, max(limits) - self.streams)

    def saw(self, info: pb.GetModelInfoResponse) -> None:
        """Records a healthy answer to a poll."""
        self._seen = {fingerprint: self._seen[fingerprint] for fingerprint in self.models}
        self._seen[info.fingerprint] = info, self._clock()
        self._foreign_streams = max(0, info.open_streams - self.streams)
        self.suspect = False

    async def ask(self) -> pb.GetModelInfoResponse:
        """Calls `GetModelInfo`."""
        call = self.stub.GetModelInfo(
            pb.GetModelInfoRequest(), timeout=POLL_TIMEOUT, metadata=self.credentials.metadata()
        )
        info: pb.GetModelInfoResponse = await call
        # A verifier sends no headers, so any that come are an HTTP/2 proxy's.
        if await call.initial_metadata():
            self.is_balanced = True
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
