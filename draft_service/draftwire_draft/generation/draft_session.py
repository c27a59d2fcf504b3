"""The event loop's side of the drafter: which generations it guesses for, and where its windows go."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress

import numpy as np

from draftwire.durations import to_seconds
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Runtime, VerifyStart, VerifyStarted
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.records import FIRST_WAIT_SECONDS, DraftOutput, DraftRequest
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.generation.pacing import ResponsePacer
from draftwire_draft.generation.record import GenerationRecord
from draftwire_draft.generation.switch import Switch
from draftwire_draft.generation.verify_call import VerifyCall
from draftwire_serving import options, wire
from draftwire_speculation.forest import Forest
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.windows import Verdicts, Windows

# Generations go on without a drafter whose step has taken this long.
STALL_SECONDS = 5.0


@dataclass(frozen=True)
class DraftSession:
    """What the drafter needs to guess for one attempt of a generation."""

    request_id: int
    start: VerifyStart
    verifier: GetModelInfoResponse
    context: ProposalContext
    model_fits: bool
    record: GenerationRecord


class DrafterHandle:
    """Passes verdicts to the drafter's thread, and its windows to the calls.

    When drafting stops for a generation, its verifier is told not to wait, and it goes on as plain
    decoding. All methods are for the event loop.
    """

    def __init__(
        self,
        switch: Switch,
        pacer: ResponsePacer,
        metrics: DraftMetrics,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        self.drafter: Drafter | None = None  # None with neither a draft model nor the lookup
        self.switch = switch
        self._pacer = pacer
        self._metrics = metrics
        self._stall_seconds = stall_seconds
        self._runtime = Runtime()
        self._sessions: dict[int, tuple[DraftSession, VerifyCall]] = {}
        # The sessions whose verifier waits for windows, because their max_wait is above zero.
        self._awaited: set[int] = set()

    def attach(self, drafter: Drafter) -> None:
        self.drafter = drafter
        if drafter.runtime:
            self._runtime = wire.runtime_message(drafter.runtime)

    def accepts(self, session: DraftSession) -> bool:
        """Returns whether to draft for a generation. If it gets less than it asked for, records why."""
        if self.drafter is None or options.node_limit(session.start.speculation) == 0:
            return False
        if obstacle := self._obstacle():
            session.record.fell_back(obstacle)
            return False
        if not session.model_fits:
            session.record.fell_back("tokenizer_mismatch")
        return True

    def switches_head_off(self, session: DraftSession) -> bool:
        """Returns whether the switch must also stop the verifier's own guesses, and records it if so."""
        if self.switch.is_on or not session.verifier.draft_head:
            return False
        if options.node_limit(session.start.speculation) != 0:
            session.record.fell_back("switched_off")
        return True

    @staticmethod
    def first_wait(session: DraftSession) -> float:
        """Returns the start message's max_wait. A fixed window is waited for as long as is allowed."""
        is_fixed = options.node_limit(session.start.speculation) is not None
        return to_seconds(session.verifier.max_wait) if is_fixed else FIRST_WAIT_SECONDS

    def has_separate_hardware(self, session: DraftSession) -> bool:
        """Returns whether the draft model can run while the target does, without slowing it."""
        uses_model = bool(self.drafter and self.drafter.model and session.model_fits)
        return uses_model and not wire.share_hardware(self._runtime, session.verifier.runtime)

    def open(
        self, session: DraftSession, call: VerifyCall, started: VerifyStarted, round_trip: float
    ) -> None:
        """Begins to draft for a generation that its verifier has taken."""
        assert self.drafter
        start = session.start
        verifier = session.verifier
        self._sessions[session.request_id] = session, call
        self._awaited.add(session.request_id)
        request = DraftRequest(
            request_id=session.request_id,
            token_ids=[*start.prompt_token_ids, *start.output_token_ids],
            prompt_length=len(start.prompt_token_ids),
            max_length=started.max_length,
            sampling_params=wire.sampling_params_for(start, verifier),
            ending_ids=options.ending_ids(start.stopping, verifier),
            max_draft_tokens=options.node_limit(start.speculation),
            max_wait=self.first_wait(session),
            context=session.context,
            verifier=zlib.crc32(call.verifier_id.encode()),
            outlook=wire.read_outlook(started.outlook),
            round_trip=round_trip,
            model_fits=session.model_fits,
            shares_hardware=wire.share_hardware(self._runtime, verifier.runtime),
        )
        self.drafter.add(request)

    def close(self, request_id: int) -> None:
        """Stops drafting for a generation. One that has no session is passed over."""
        if self._sessions.pop(request_id, None) and self.drafter:
            self._awaited.discard(request_id)
            self.drafter.remove(request_id)

    def report(self, verdicts: Verdicts, outlook: Outlook) -> None:
        """Gives the drafter one pass's verdicts, unless none of them is its concern."""
        if self.drafter is None or self._sessions.keys().isdisjoint(verdicts.request_ids):
            return
        if obstacle := self._obstacle():
            for request_id in list(self._sessions):
                self._fall_back(request_id, obstacle)
            return
        self.drafter.report(verdicts, outlook)
        in_need = compress(verdicts.request_ids, verdicts.needs_window.tolist())
        if self._awaited.isdisjoint(in_need):
            self._pacer.release()
        else:
            self._pacer.hold()

    def deliver(self, output: DraftOutput) -> None:
        """Takes what a step of the drafter has produced."""
        if output.windows:
            self._send(output.windows, output.seconds)
        for request_id in output.failed:
            self._fall_back(request_id, "draft_error")
        if output.windows or output.failed:
            self._pacer.release()
        if output.seconds:
            self._metrics.draft_time.record(output.seconds)
        for round_trip in output.round_trips:
            self._metrics.network_time.record(round_trip)

    def _send(self, windows: Windows, seconds: float) -> None:
        """Sends each window on its generation's call, and drops those of closed sessions."""
        rows_by_call: dict[VerifyCall, list[int]] = defaultdict(list)
        for row, request_id in enumerate(windows.request_ids):
            if entry := self._sessions.get(request_id):
                session, call = entry
                rows_by_call[call].append(row)
                if session.record.is_traced:
                    session.record.drafted(seconds)
        for call, rows in rows_by_call.items():
            has_all = len(rows) == len(windows.request_ids)
            call.send_windows(windows if has_all else windows.take(np.array(rows)))
        # NaN, which changes nothing, fails both comparisons.
        self._awaited.difference_update(compress(windows.request_ids, windows.max_waits == 0))
        awaited = compress(windows.request_ids, (windows.max_waits > 0).tolist())
        self._awaited.update(self._sessions.keys() & awaited)

    def _obstacle(self) -> str | None:
        """Returns why no generation can be drafted for now, if there is a reason."""
        if not self.switch.is_on:
            return "switched_off"
        if self.drafter and self.drafter.watchdog.step_age > self._stall_seconds:
            return "draft_stalled"
        return None

    def _fall_back(self, request_id: int, reason: str) -> None:
        if entry := self._sessions.get(request_id):
            session, call = entry
            session.record.fell_back(reason)
            self.close(request_id)
            # Any position will do for an empty window whose max_wait is zero.
            call.send_windows(Windows([request_id], np.zeros(1, int), np.zeros(1), Forest.empty()))
