"""Measures many `Generate` streams while all of them are decoding.

The client shares its cores with the services. So it only notes each message's bytes and time, and
parses them after the run.
"""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from benchmarks.cpu_time import cpu_seconds
from draftwire import transport
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse

_GENERATE = "/draftwire.v1.GenerationService/Generate"
# Once every stream has a token, the services get this long to adapt to the load.
_SETTLING_SECONDS = 1.0
_POLL_SECONDS = 0.05
# A run fails if some stream gets nothing for this long.
_STALL_SECONDS = 60.0


@dataclass
class Recording:
    """One stream's serialised responses, and when each came."""

    times: list[float] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)

    def responses(self) -> list[GenerateResponse]:
        return [GenerateResponse.FromString(message) for message in self.messages]

    def has_tokens(self) -> bool:
        return any(GenerateResponse.FromString(message).token_ids for message in self.messages)


@dataclass(frozen=True)
class SteadyState:
    """One run's rates, summed over its streams."""

    outputs: list[list[int]]
    tokens_per_second: float
    messages_per_second: float
    # The share of the tokens that were accepted guesses.
    accepted_share: float
    # The share of one core that each group of processes used.
    cpu_shares: Mapping[str, float]

    @staticmethod
    def of(
        recordings: Sequence[Recording], start: float, end: float, cpu_shares: Mapping[str, float]
    ) -> SteadyState:
        """Times each stream from its last message before `start` to its first after `end`.

        So no pass is counted in part, and a stall at either end is counted whole.
        """
        outputs = []
        tokens = messages = accepted = 0.0
        for recording in recordings:
            responses = recording.responses()
            outputs.append([token for response in responses for token in response.token_ids])
            first = bisect_right(recording.times, start) - 1
            last = bisect_left(recording.times, end)
            seconds = recording.times[last] - recording.times[first]
            counted = responses[first + 1 : last + 1]
            messages += len(counted) / seconds
            tokens += sum(len(response.token_ids) for response in counted) / seconds
            accepted += sum(response.accepted_tokens for response in counted) / seconds
        return SteadyState(outputs, tokens, messages, accepted / tokens, cpu_shares)

    def agrees_with(self, other: SteadyState) -> bool:
        """Says whether each stream has the other run's tokens, as far as both got."""
        return all(
            ours[: len(theirs)] == theirs[: len(ours)]
            for ours, theirs in zip(self.outputs, other.outputs, strict=True)
        )


async def _record(call: Any, recording: Recording) -> None:
    async for message in call:
        recording.times.append(time.perf_counter())
        recording.messages.append(message)
    raise RuntimeError("a stream ran out of tokens before the run ended; measure for fewer seconds")


async def _until_all(recordings: Sequence[Recording], holds: Callable[[Recording], bool]) -> None:
    async with asyncio.timeout(_STALL_SECONDS):
        for recording in recordings:
            # It polls, so that the readers need do nothing more for each message.
            while not holds(recording):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


async def measure(
    address: str,
    requests: Sequence[GenerateRequest],
    seconds: float,
    processes: Mapping[str, Sequence[psutil.Process]],
) -> SteadyState:
    """Starts all the requests, measures for `seconds` once they have settled, and cancels them."""
    recordings = [Recording() for _ in requests]
    async with transport.async_channel(address) as channel, asyncio.TaskGroup() as group:
        generate: Any = channel.unary_stream(_GENERATE, GenerateRequest.SerializeToString)
        readers = [
            group.create_task(_record(generate(request), recording))
            for request, recording in zip(requests, recordings, strict=True)
        ]
        await _until_all(recordings, Recording.has_tokens)
        await asyncio.sleep(_SETTLING_SECONDS)

        used_before = {name: cpu_seconds(members) for name, members in processes.items()}
        start = time.perf_counter()
        await asyncio.sleep(seconds)
        end = time.perf_counter()
        cpu_shares = {
            name: (cpu_seconds(members) - used_before[name]) / (end - start)
            for name, members in processes.items()
        }

        await _until_all(recordings, lambda recording: recording.times[-1] >= end)
        for reader in readers:
            reader.cancel()
    return SteadyState.of(recordings, start, end, cpu_shares)
