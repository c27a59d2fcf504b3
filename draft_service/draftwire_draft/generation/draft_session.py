"""Connects a `Verify` stream to the drafter, and lets go of it when drafting must stop."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

from draftwire.durations import to_duration
from draftwire.v1.verifier_pb2 import (
    GetModelInfoResponse,
    Verdict,
    VerifyStart,
    VerifyStarted,
    Window,
)
from draftwire.watched import Watched
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.stream import Offer, Stream
from draftwire_draft.generation.record import GenerationRecord
from draftwire_engine.errors import StartupError
from draftwire_serving import options
from draftwire_serving.tasks import from_any_thread
from draftwire_speculation.proposers.hints import Guidance

logger = logging.getLogger(__name__)

STALL_SECONDS = 5.0


class Switch:
    """--speculation-file. A file reaches every replica through a ConfigMap, and survives restarts."""

    def __init__(self, path: str | None) -> None:
        self._was_on = True
        try:
            self._setting = Watched(lambda: self._read(Path(path)) if path else True)
        except (OSError, ValueError) as error:
            raise StartupError(f"--speculation-file: {error}") from error

    def _read(self, path: Path) -> bool:
        word = path.read_text("utf-8-sig", "replace").strip().lower() if path.exists() else "on"
        if word not in ("on", "off"):
            raise ValueError(f"{path} must say on or off")
        if (is_on := word == "on") != self._was_on:
            logger.warning("Speculation is switched %s by %s.", word, path)
        self._was_on = is_on
        return is_on

    @property
    def is_on(self) -> bool:
        return self._setting.value


@dataclass(frozen=True)
class Drafting:
    drafter: Drafter | None  # None with neither a model nor the lookup
    switch: Switch

    def obstacle(self) -> str | None:
        if not self.switch.is_on:
            return "switched_off"
        return (
            "draft_stalled"
            if self.drafter and self.drafter.watchdog.step_age > STALL_SECONDS
            else None
        )


class Speculation:
    """Sets the start message's `max_wait`. Verdicts come here first, so a slow client delays no window."""

    def __init__(
        self,
        drafting: Drafting,
        record: GenerationRecord,
        start: VerifyStart,
        verifier: GetModelInfoResponse,
        model_fits: bool,
        guidance: Guidance,
    ) -> None:
        self._drafting, self._record, self._start = drafting, record, start
        self._verifier, self._model_fits, self._guidance = verifier, model_fits, guidance
        self._drafter = drafting.drafter if options.node_limit(start.speculation) != 0 else None
        self._stream: Stream | None = None
        self._windows: asyncio.Queue[Window | None] = asyncio.Queue()
        self._check()
        if self._drafter and not model_fits:
            record.fell_back("tokenizer_mismatch")
        wait = self._drafter.first_wait(start, verifier) if self._drafter else 0
        start.max_wait.CopyFrom(to_duration(wait))

    def begin(self, started: VerifyStarted, round_trip: float) -> None:
        if self._drafter:
            self._stream = self._drafter.open(
                self._start,
                started,
                self._verifier,
                round_trip,
                from_any_thread(self._offer),
                model_fits=self._model_fits,
                guidance=self._guidance,
            )

    def report(self, verdict: Verdict) -> None:
        self._record.verdict_came(verdict)
        if verdict.finish_reason:
            self.end()
        self._check()
        if self._drafter and self._stream:
            self._drafter.report(self._stream, verdict)

    async def next_window(self) -> Window | None:
        """The newest. None when no more will come."""
        window = await self._windows.get() if self._drafter else None
        while window is not None and not self._windows.empty():
            window = self._windows.get_nowait()
        return window

    def end(self) -> None:
        if self._drafter and self._stream:
            self._drafter.close(self._stream)
        self._drafter = self._stream = None
        self._windows.put_nowait(None)

    def _check(self) -> None:
        if self._drafter and (reason := self._drafting.obstacle()):
            self._fall_back(reason)

    def _fall_back(self, reason: str) -> None:
        self._record.fell_back(reason)
        self.end()

    def _offer(self, offer: Offer | None) -> None:
        if not self._drafter:
            return
        if offer is None:
            self._fall_back("draft_error")
            return
        self._windows.put_nowait(offer.window)
        self._record.drafted(offer.seconds)
