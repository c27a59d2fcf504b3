"""The verifier's status line: what it has done lately, and how full it is."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from draftwire_speculation.windows import Verdicts

logger = logging.getLogger(__name__)


class EngineLoad(NamedTuple):
    num_running: int
    num_queued: int
    cache_usage: float


@dataclass
class Activity:
    """What has happened since the last line."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefill_tokens: int = 0
    output_tokens: int = 0
    verdicts: int = 0
    drafted: int = 0
    accepted: int = 0
    passes: int = 0
    pass_seconds: float = 0.0
    preemptions: int = 0

    def add_prompt(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens

    def add_pass(self, verdicts: Verdicts) -> None:
        self.output_tokens += int(verdicts.num_tokens.sum())
        self.verdicts += len(verdicts.request_ids)
        self.drafted += int(verdicts.num_verified.sum())
        self.accepted += int(verdicts.num_accepted.sum())
        self.passes += 1
        self.pass_seconds += verdicts.pass_seconds


def _ratio(part: float, whole: float) -> float:
    return round(part / whole, 3) if whole else 0.0


class StatusLog:
    """Logs a line at an interval while there is work, and one more when the work has ended."""

    def __init__(self, load: Callable[[], EngineLoad]) -> None:
        self.activity = Activity()
        self._load = load
        self._was_idle = True

    async def run(self, interval: float, verifier_id: str) -> None:
        since = time.monotonic()
        while True:
            await asyncio.sleep(interval)
            now = time.monotonic()
            self.log(now - since, verifier_id)
            since = now

    def log(self, seconds: float, verifier_id: str) -> None:
        activity = self.activity
        self.activity = Activity()
        load = self._load()
        was_idle = self._was_idle
        has_worked = activity.passes or activity.prefill_tokens
        self._was_idle = not (has_worked or load.num_running or load.num_queued)
        if was_idle and self._was_idle:
            return
        fields = {
            "output_tokens_per_s": round(activity.output_tokens / seconds, 1),
            "prefill_tokens_per_s": round(activity.prefill_tokens / seconds, 1),
            "running": load.num_running,
            "queued": load.num_queued,
            "cache_usage": round(load.cache_usage, 3),
            "prefix_hit_rate": _ratio(activity.cached_tokens, activity.prompt_tokens),
            "tokens_per_pass": _ratio(activity.output_tokens, activity.verdicts),
            "acceptance_rate": _ratio(activity.accepted, activity.drafted),
            "pass_ms": _ratio(1000 * activity.pass_seconds, activity.passes),
            "preemptions": activity.preemptions,
            "verifier_id": verifier_id,
        }
        logger.info("Status of the last %.0f s:", seconds, extra={"fields": fields})
