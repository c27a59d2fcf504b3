"""Keeps track of the verifiers, and of the models that they serve."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import grpc

from draftwire import transport
from draftwire.durations import to_seconds
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.fleet.discovery import Discovery, Endpoint
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.text.processor import RequestProcessor
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig

logger = logging.getLogger(__name__)

_RESOLVE_SECONDS, _POLL_SECONDS, _EAGER_POLL_SECONDS = 2.0, 1.0, 0.2
_SURVEY_SECONDS, _FORGET_MODEL_SECONDS = 2.5, 600.0
_TRANSIENT = (
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
)

Describe = Callable[[GetModelInfoResponse, Mapping[str, bytes]], RequestProcessor]


class Fleet:
    def __init__(self, config: DraftConfig) -> None:
        self.replicas: list[Replica] = []
        self.targets: dict[str, RequestProcessor] = {}  # by fingerprint
        self._discovery = Discovery(config.verifier_address)
        self._credentials = config.verifier_credentials()
        self._stall_timeout = config.stall_timeout
        self._last_seen: dict[str, float] = {}
        self._learning = asyncio.Lock()
        self.first_target: asyncio.Future[RequestProcessor] = asyncio.Future()
        """Until it comes, an address that does not answer as a verifier is a fatal mistake."""

    @property
    def is_available(self) -> bool:
        return any(replica.models for replica in self.replicas)

    def target(self, fingerprint: str) -> RequestProcessor | None:
        """With the largest cache that its replicas have now."""
        target, live = (
            self.targets.get(fingerprint),
            (own.models.get(fingerprint) for own in self.replicas),
        )
        largest = max(filter(None, live), key=lambda info: info.cache_tokens, default=None)
        return replace(target, info=largest) if target and largest else target

    async def check_draft(self) -> None:
        """Raises unless the draft model fits a target. In a rollout, the old one may answer first."""
        deadline = time.monotonic() + _SURVEY_SECONDS
        while all(mismatches := [target.mismatch for target in self.targets.values()]):
            if time.monotonic() > deadline and not self._learning.locked():
                raise StartupError(mismatches[0])
            await asyncio.sleep(_EAGER_POLL_SECONDS)

    async def run(self, describe: Describe) -> None:
        wanted: set[tuple[Endpoint, int]] = set()
        tended: dict[tuple[Endpoint, int], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                version = self._credentials.version  # a renewed certificate needs new channels
                found = {(endpoint, version) for endpoint in await self._discovery.endpoints()}
                wanted.clear()
                wanted.update(found)
                tended = {key: task for key, task in tended.items() if not task.done()}
                for key in wanted - tended.keys():
                    tended[key] = tasks.create_task(self._tend(key, wanted, describe))
                self._forget_old_models()
                await asyncio.sleep(_RESOLVE_SECONDS)

    def _forget_old_models(self) -> None:
        for fingerprint, seen in list(self._last_seen.items()):
            if time.monotonic() - seen > _FORGET_MODEL_SECONDS:
                del self._last_seen[fingerprint], self.targets[fingerprint]

    async def _tend(
        self, key: tuple[Endpoint, int], wanted: set[tuple[Endpoint, int]], describe: Describe
    ) -> None:
        """An address that is no longer wanted stays until its last stream has ended."""
        address, authority = key[0]
        async with transport.async_channel(
            address, self._credentials, authority=authority
        ) as channel:
            replica, state = Replica(address, channel, self._credentials), ""
            self.replicas.append(replica)
            try:
                while key in wanted or replica.streams:
                    if key not in wanted:
                        replica.suspect = True
                    elif (latest := await self._poll(replica, describe)) != state:
                        is_setback = replica.suspect and self.first_target.done()
                        level = logging.WARNING if is_setback else logging.INFO
                        logger.log(level, "The verifier at %s %s", address, state := latest)
                    await asyncio.sleep(_EAGER_POLL_SECONDS if replica.suspect else _POLL_SECONDS)
            finally:
                self.replicas.remove(replica)

    async def _poll(self, replica: Replica, describe: Describe) -> str:
        """Returns its state, in words."""
        try:
            info = await replica.ask()
            if to_seconds(info.progress.step_age) > self._stall_timeout:
                problem = "its engine is stalled"
            elif await self._learn(replica, info, describe):
                replica.saw(info)
                self._last_seen[info.fingerprint] = time.monotonic()
                if not self.first_target.done():
                    self.first_target.set_result(self.targets[info.fingerprint])
                return "is up."
            else:
                return "serves more than one model."
        except grpc.aio.AioRpcError as error:
            problem = f"{error.code().name}, {error.details()}"
            if error.code() not in _TRANSIENT:
                self._refuse_to_start(f"{replica.name} did not answer as a verifier: {problem}")
        except StartupError as error:
            self._refuse_to_start(problem := str(error))
        replica.suspect = True
        return f"is not available: {problem}"

    def _refuse_to_start(self, reason: str) -> None:
        if not self.first_target.done():
            self.first_target.set_exception(StartupError(reason))

    async def _learn(
        self, replica: Replica, info: GetModelInfoResponse, describe: Describe
    ) -> bool:
        if info.fingerprint in self.targets:
            return True
        async with self._learning:
            if info.fingerprint not in self.targets:
                if (files := await replica.tokenizer_files(info.fingerprint)) is None:
                    return False
                target = await asyncio.to_thread(describe, info, files)
                self.targets[info.fingerprint] = target
                logger.info("The target %s has the fingerprint %s.", info.model, info.fingerprint)
                if target.mismatch:
                    logger.warning("%s. Its requests go without the draft model.", target.mismatch)
        return True
