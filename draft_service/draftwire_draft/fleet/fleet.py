"""Keeps track of the verifiers, and of the models that they serve."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import grpc

from draftwire import transport
from draftwire.durations import to_seconds
from draftwire.errors import RequestError
from draftwire.proxies import proxy_notice
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.fleet import routing
from draftwire_draft.fleet.discovery import Discovery, Endpoint
from draftwire_draft.fleet.replica import POLL_TIMEOUT, REMEMBERED_SECONDS, Replica
from draftwire_draft.fleet.state_log import StateLog
from draftwire_draft.text.processor import RequestProcessor
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig

logger = logging.getLogger(__name__)

# How often DNS is asked for new and departed verifiers.
_RESOLVE_SECONDS = 2.0
# How often a healthy replica is asked for its model and load.
_POLL_SECONDS = 1.0
# A suspect replica is asked more often, so that its recovery is noticed quickly.
_EAGER_POLL_SECONDS = 0.2
# How long start-up waits for a target that the draft model fits, while other replicas answer.
_SURVEY_SECONDS = 2.5
# A model's tokenizer is kept this long after its last replica, in case one comes back.
_FORGET_MODEL_SECONDS = 600.0
# A verifier that is starting, or a proxy before it, can answer with these.
_TRANSIENT_CODES = (
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
)

BuildProcessor = Callable[[GetModelInfoResponse, Mapping[str, bytes]], RequestProcessor]
"""Makes a target's processor from its description and its tokenizer's files."""

ChannelKey = tuple[Endpoint, int]
"""An endpoint and the credentials' version, since a renewed certificate needs a new channel."""


class Fleet:
    """The verifier replicas that are known now, and a `RequestProcessor` for each of their models.

    `run` keeps both current, with one polling task for each replica. `targets` is keyed by the
    model's fingerprint. `first_target` resolves when a verifier first answers. Until then, an
    address that answers as something else is taken for a mistake, and fails start-up.
    """

    def __init__(
        self,
        config: DraftConfig,
        clock: Callable[[], float],
        remembered_seconds: float = REMEMBERED_SECONDS,
    ) -> None:
        """`clock` leaves out the time in which this process was too busy to hear a verifier."""
        self.replicas: list[Replica] = []
        self.targets: dict[str, RequestProcessor] = {}
        self.first_target: asyncio.Future[RequestProcessor] = asyncio.Future()
        self._discovery = Discovery(config.verifier_address)
        self._credentials = config.verifier_credentials()
        self._stall_timeout = config.stall_timeout
        self._clock = clock
        self._remembered_seconds = remembered_seconds
        aliases = config.served_model_name
        self._aliases = [name.strip() for name in aliases.split(",")] if aliases else []
        # The names under which verifiers have reported each model, by fingerprint.
        self._names: dict[str, set[str]] = defaultdict(set)
        self._discovered: set[ChannelKey] = set()
        self._last_seen: dict[str, float] = {}
        self._loading_target = asyncio.Lock()

    @property
    def is_available(self) -> bool:
        """Whether any replica has answered lately."""
        return any(replica.models for replica in self.replicas)

    @property
    def room(self) -> float:
        """The most further streams that the replicas could take. It is infinite if that is unknown."""
        rooms = [replica.room for replica in self.replicas if replica.models]
        return sum(rooms) if rooms else math.inf

    def unavailable(self, problem: str) -> RequestError:
        """Returns the error for a request that no verifier takes. It names a proxy that may be why."""
        failing = (replica for replica in self.replicas if replica.suspect or not replica.models)
        if notice := next(filter(None, (replica.proxy_notice for replica in failing)), None):
            problem = f"{problem}. {notice}"
        return RequestError(grpc.StatusCode.UNAVAILABLE, problem, retry_after=1)

    def target(self, fingerprint: str) -> RequestProcessor | None:
        """Returns a model's processor, with the limits of its replica that has the largest cache."""
        target = self.targets.get(fingerprint)
        infos = (replica.models.get(fingerprint) for replica in self.replicas)
        largest = max(filter(None, infos), key=lambda info: info.cache_tokens, default=None)
        return replace(target, info=largest) if target and largest else target

    def names_of(self, fingerprint: str) -> list[str]:
        """Returns the names that select a model. --served-model-name applies to every model."""
        return self._aliases or sorted(self._names[fingerprint])

    def fingerprints_named(self, name: str) -> set[str]:
        """Returns the known models that a request's `model` selects. An empty name selects all."""
        if not name or name in self._aliases:
            return set(self.targets)
        if named := {model for model in self.targets if name in self.names_of(model)}:
            return named
        known = {known: None for model in self.targets for known in self.names_of(model)}
        if not known:
            raise self.unavailable("no verifier answers")
        raise RequestError(grpc.StatusCode.NOT_FOUND, f"the model is {' or '.join(known)}")

    def available_models(self) -> dict[str, GetModelInfoResponse]:
        """Returns the models that a verifier serves now, by name. A request's default comes first."""
        models: dict[str, GetModelInfoResponse] = {}
        for fingerprint in routing.ranked_models(self.replicas):
            if target := self.target(fingerprint):
                for name in self.names_of(fingerprint):
                    models.setdefault(name, target.info)
        return models

    async def check_draft(self) -> None:
        """Raises `StartupError` unless the draft model fits at least one target.

        It waits a little, since during a rollout a replica of the old model may answer first.
        """
        deadline = time.monotonic() + _SURVEY_SECONDS
        while True:
            mismatches = [target.mismatch for target in self.targets.values()]
            if not all(mismatches):
                return
            if time.monotonic() > deadline and not self._loading_target.locked():
                raise StartupError(mismatches[0])
            await asyncio.sleep(_EAGER_POLL_SECONDS)

    async def run(self, build_processor: BuildProcessor) -> None:
        """Discovers and polls the replicas until it is cancelled."""
        watchers: dict[ChannelKey, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                version = self._credentials.version
                endpoints = await self._discovery.endpoints()
                self._discovered = {(endpoint, version) for endpoint in endpoints}
                watchers = {key: task for key, task in watchers.items() if not task.done()}
                for key in self._discovered - watchers.keys():
                    watchers[key] = tasks.create_task(self._watch(key, build_processor))
                self._forget_old_models()
                await asyncio.sleep(_RESOLVE_SECONDS)

    def _forget_old_models(self) -> None:
        for fingerprint, seen_at in list(self._last_seen.items()):
            if self._clock() - seen_at > _FORGET_MODEL_SECONDS:
                del self._last_seen[fingerprint]
                del self._names[fingerprint]
                del self.targets[fingerprint]

    async def _watch(self, key: ChannelKey, build_processor: BuildProcessor) -> None:
        """Keeps one replica in the fleet, and polls it.

        A replica that discovery no longer finds stays until its last stream has ended.
        """
        address, authority = key[0]
        async with transport.async_channel(
            address, self._credentials, authority=authority
        ) as channel:
            replica = Replica(
                address, channel, self._credentials, self._clock, self._remembered_seconds
            )
            replica.proxy_notice = proxy_notice(address, authority)
            log = StateLog(replica)
            self.replicas.append(replica)
            try:
                while key in self._discovered or replica.streams:
                    if key in self._discovered:
                        if state := await self._poll(replica, build_processor):
                            log.report(state, is_starting=not self.first_target.done())
                    else:
                        replica.suspect = True
                    await asyncio.sleep(_EAGER_POLL_SECONDS if replica.suspect else _POLL_SECONDS)
            finally:
                self.replicas.remove(replica)

    async def _poll(self, replica: Replica, build_processor: BuildProcessor) -> str | None:
        """Asks a replica for its model and load, and returns its state in words for the log.

        Returns None if the poll timed out because this process was busy, which says nothing.
        """
        asked_at = self._clock()
        try:
            info = await replica.ask()
            if to_seconds(info.progress.step_age) > self._stall_timeout:
                problem = "its engine is stalled"
            elif await self._ensure_target(replica, info, build_processor):
                replica.saw(info)
                self._last_seen[info.fingerprint] = self._clock()
                self._names[info.fingerprint].add(info.model)
                if not self.first_target.done():
                    self.first_target.set_result(self.targets[info.fingerprint])
                return "is up."
            else:
                return "serves more than one model."
        except grpc.aio.AioRpcError as error:
            timed_out = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if timed_out and self._clock() - asked_at < POLL_TIMEOUT / 2:
                return None
            problem = f"{error.code().name}, {error.details()}"
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                problem = (
                    "UNAUTHENTICATED, it needs a valid --verifier-token or --verifier-token-file"
                )
                self._fail_start_up(f"{replica.name} refused this service: {problem}")
            elif error.code() not in _TRANSIENT_CODES:
                self._fail_start_up(f"{replica.name} did not answer as a verifier: {problem}")
        except StartupError as error:
            problem = str(error)
            self._fail_start_up(problem)
        replica.suspect = True
        notice = f". {replica.proxy_notice}" if replica.proxy_notice else ""
        return f"is not available: {problem}{notice}"

    def _fail_start_up(self, reason: str) -> None:
        """Stops the service from starting. Once a verifier has answered, this does nothing."""
        if not self.first_target.done():
            self.first_target.set_exception(StartupError(reason))

    async def _ensure_target(
        self, replica: Replica, info: GetModelInfoResponse, build_processor: BuildProcessor
    ) -> bool:
        """Fetches a new model's tokenizer and builds its processor.

        Returns False if a proxy sent the fetch to a verifier with another model.
        """
        if info.fingerprint in self.targets:
            return True
        async with self._loading_target:
            if info.fingerprint in self.targets:
                return True
            files = await replica.tokenizer_files(info.fingerprint)
            if files is None:
                return False
            target = await asyncio.to_thread(build_processor, info, files)
            self.targets[info.fingerprint] = target
            logger.info("The target %s has the fingerprint %s.", info.model, info.fingerprint)
            if target.mismatch:
                logger.warning("%s. Its requests go without the draft model.", target.mismatch)
        return True
