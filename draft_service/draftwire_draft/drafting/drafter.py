"""The drafting loop. It runs on one thread, and serves all streams in batches."""

from __future__ import annotations

import logging
import math
import queue
import time
from collections.abc import Callable
from functools import partial

from draftwire.durations import to_duration, to_seconds
from draftwire.v1.verifier_pb2 import (
    GetModelInfoResponse,
    Outlook,
    Runtime,
    Verdict,
    VerifyStart,
    VerifyStarted,
)
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.policy import PROBE_ROUNDS, Policy
from draftwire_draft.drafting.stream import Offer, Stream
from draftwire_draft.text.transcript import committed_ids
from draftwire_engine.cache.blocks import BlockTable
from draftwire_engine.watchdog import StepWatchdog
from draftwire_serving import options, wire
from draftwire_serving.config import DraftConfig
from draftwire_serving.wire import sampling_params_for
from draftwire_speculation.calibration import Calibration
from draftwire_speculation.guess_tree import Guess, GuessTree, as_tree
from draftwire_speculation.proposers.draft_model import DraftModel
from draftwire_speculation.proposers.hints import Guidance, Hints

logger = logging.getLogger(__name__)

_AUTOMATIC_DEPTH = 32
_FIRST_WAIT = 0.25


class Drafter:
    """`first_wait`, `open`, `report`, `close` and `stop` are for other threads."""

    def __init__(
        self,
        config: DraftConfig,
        model: DraftModel | None,
        clock: Callable[[], float] = time.monotonic,
        on_round_trip: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.model, self.streams, self.watchdog = model, list[Stream](), StepWatchdog()
        self.policy = Policy(model.step_seconds, model.prefill_row_seconds) if model else Policy()
        self.model_pays = True
        self._config, self._clock, self._on_round_trip = config, clock, on_round_trip
        self._calibration = Calibration()
        self._runtime = wire.runtime_message(model.runner.runtime_info()) if model else Runtime()
        self._mail: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopped, self._load = False, 0

    @staticmethod
    def first_wait(start: VerifyStart, verifier: GetModelInfoResponse) -> float:
        """The start message's max_wait. A fixed window is waited for as long as the verifier allows."""
        fixed = options.node_limit(start.speculation) is not None
        return to_seconds(verifier.max_wait) if fixed else _FIRST_WAIT

    def open(
        self,
        start: VerifyStart,
        started: VerifyStarted,
        verifier: GetModelInfoResponse,
        round_trip: float,
        send: Callable[[Offer | None], object],
        *,
        model_fits: bool = True,
        guidance: Guidance | None = None,
    ) -> Stream:
        token_ids = [*start.prompt_token_ids, *start.output_token_ids]
        hints = Hints(
            token_ids, len(start.prompt_token_ids), guidance or Guidance(), self._config.lookup
        )
        ending_ids = options.ending_ids(start.stopping, verifier)
        stream = Stream(
            settings=sampling_params_for(start, verifier),
            token_ids=token_ids,
            prompt_length=len(start.prompt_token_ids),
            max_length=started.max_length,
            node_limit=options.node_limit(start.speculation),
            tree=GuessTree(self._calibration, hints, ending_ids, self._config.max_branches),
            table=BlockTable(start.cache_salt),
            outlook=started.outlook,
            max_wait=to_seconds(start.max_wait),
            send=send,
            vocabulary_size=verifier.vocabulary_size,
            model_fits=model_fits,
            competes=wire.share_hardware(self._runtime, verifier.runtime),
        )
        self._mail.put(partial(self._begin, stream, round_trip))
        return stream

    def report(self, stream: Stream, verdict: Verdict) -> None:
        self._mail.put(partial(self._advance, stream, verdict, self._clock()))

    def close(self, stream: Stream) -> None:
        self._mail.put(partial(self._drop, stream))

    def stop(self) -> None:
        self._mail.put(None)

    def run(self) -> None:
        pause: float | None = None
        while not self._stopped:
            try:
                pause = self.step(pause)
            except Exception:
                logger.exception(
                    "Drafting failed. Its %d streams go on as plain decoding.", len(self.streams)
                )
                for stream in list(self.streams):
                    stream.send(None)
                    self._drop(stream)

    def step(self, pause: float | None = 0.0) -> float | None:
        """Reads all mail, so that it works from the newest verdicts, then does the most urgent job.

        Returns how long to wait for mail before the next step; None is without limit.
        """
        if self._read_mail(pause):
            return None
        if due := [s for s in self.streams if s.due and not self._awaits_prefill(s)]:
            if (hold := self._hold_for_batch(due)) > 0:
                return hold
            self._draft_windows(due)
            return 0.0
        if self.model and (self._prefill(self.model) or self._draft_ahead(self.model)):
            return 0.0
        return None

    def _read_mail(self, pause: float | None) -> bool:
        """Returns whether to stop."""
        self.watchdog.go_idle()
        try:
            letter = self._mail.get(timeout=pause)
            while letter is not None:
                self.watchdog.begin_step()
                letter()
                letter = self._mail.get_nowait()
            self._stopped = True
        except queue.Empty:
            self.watchdog.begin_step()
        return self._stopped

    def _begin(self, stream: Stream, round_trip: float) -> None:
        self.streams.append(stream)
        self.policy.round_trip.add_seconds(round_trip)
        load, self._load = self._load, stream.outlook.running_requests
        for other in self.streams if load != self._load else [stream]:
            if not other.started:  # it has had no verdict to tell it of the new load
                other.outlook = stream.outlook
                self._choose_model(other)
        self._send(stream, [])  # only to correct max_wait: guesses would delay the first token

    def _drop(self, stream: Stream) -> None:
        if stream in self.streams:
            self.streams.remove(stream)
            if self.model:
                self.model.release(stream)

    def _advance(self, stream: Stream, verdict: Verdict, received: float) -> None:
        if stream not in self.streams:
            return
        if (sent := stream.sent_at.get(verdict.window_id)) is not None:
            round_trip = max(0.0, received - sent - to_seconds(verdict.timings.window_age))
            self.policy.round_trip.add_seconds(round_trip)
            self._on_round_trip(round_trip)
            stream.sent_at = {
                id_: at for id_, at in stream.sent_at.items() if id_ > verdict.window_id
            }
        if self.model:
            self.model.forget_guesses(stream)
        token_ids = committed_ids(verdict)
        stream.token_ids += token_ids
        for hit in stream.tree.advance(token_ids):
            self.policy.acceptance.add(hit)
        stream.outlook, stream.started, stream.due = verdict.outlook, True, verdict.needs_window
        stream.in_flight_until = 0.0
        self._choose_model(stream)
        if not stream.due:  # a window drafted ahead is being verified already
            self._refresh(stream)
            offered = set(stream.offered)
            stream.verifying = [
                g for g in shaping.window_below(stream, stream.tree.root) if g in offered
            ]
            stream.ahead_until = self._ahead_until(stream, idle_seconds=0.0)

    def _choose_model(self, stream: Stream) -> None:
        policy, outlook = self.policy, stream.outlook
        stream.probe_rounds = max(0, stream.probe_rounds - (stream.uncomputed <= _AUTOMATIC_DEPTH))
        if self.model is None or not stream.model_fits or self.model.deepest(stream) < 0:
            stream.uses_model = False
        elif stream.node_limit is not None:
            stream.uses_model = True
        elif not policy.rows_to_spare(outlook):
            stream.uses_model = False
        elif self._weigh_model(outlook):
            stream.uses_model = True
        else:
            if (
                stream.started
                and not stream.probe_rounds
                and policy.take_probe(outlook, stream.uncomputed)
            ):
                stream.probe_rounds = 1 + PROBE_ROUNDS  # the first asks the verifier to wait
            stream.uses_model = stream.probe_rounds > 0

    def _weigh_model(self, outlook: Outlook) -> bool:
        pays = self.policy.model_pays(outlook)
        if pays != self.model_pays:
            logger.info(
                "The draft model %s: %s, beside a pass of %.1f ms.",
                "resumes" if pays else "rests",
                self.policy,
                1e3 * outlook.pass_seconds[0],
            )
        self.model_pays = pays
        return pays

    def _refresh(self, stream: Stream) -> None:
        room = stream.max_length - len(stream.token_ids) - 1
        stream.tree.refresh(min(room, max(stream.node_limit or 0, _AUTOMATIC_DEPTH)))

    def _hold_for_batch(self, due: list[Stream]) -> float:
        """On shared cores, drafting waits for the running pass. Drafting beside it would slow both,
        and the streams would go on taking turns where they could share each pass.
        """
        near = self.policy.round_trip.value < due[0].outlook.pass_seconds[0] / 4
        if not (near and any(s.competes and s.uses_model and s.max_wait for s in due)):
            return 0.0
        return max(s.in_flight_until for s in self.streams if s.competes) - self._clock()

    def _draft_windows(self, due: list[Stream]) -> None:
        guessing = [
            s for s in due if s.node_limit is not None or self.policy.rows_to_spare(s.outlook)
        ]
        started = self._clock()
        for stream in guessing:
            self._refresh(stream)
        if self.model:
            self._grow(
                self.model, [stream for stream in guessing if self._can_guess(self.model, stream)]
            )
        for stream in due:
            stream.due = False
            stream.verifying = (
                shaping.window_below(stream, stream.tree.root) if stream in guessing else []
            )
            stream.unreported_seconds += self._clock() - started
            self._send(stream, stream.verifying, must_answer=stream.max_wait > 0)
            if stream.tree.root.expanded:
                waited = self._clock() - started + self.policy.round_trip.value
                surplus = shaping.surplus(stream, [guess.chance for guess in stream.verifying])
                self.policy.worth_of_waiting.add(
                    surplus - stream.outlook.tokens_per_second * waited
                )
            stream.ahead_until = self._ahead_until(
                stream, idle_seconds=self.policy.round_trip.value / 2
            )
            if stream.max_wait:
                passes = stream.outlook.pass_seconds
                stream.in_flight_until = (
                    self._clock() + 1.5 * passes[min(len(stream.verifying), len(passes) - 1)]
                )

    def _can_guess(self, model: DraftModel, stream: Stream) -> bool:
        return (
            stream.uses_model
            and model.reserve(stream, self.streams)
            and stream.uncomputed <= model.chunk_rows
        )

    def _awaits_prefill(self, stream: Stream) -> bool:
        """Only a fixed window is held back for a long prefill. An automatic one goes without."""
        model = self.model
        if model is None or stream.node_limit is None or stream.copying or not stream.uses_model:
            return False
        return model.reserve(stream, self.streams) and stream.uncomputed > model.chunk_rows

    def _grow(self, model: DraftModel, streams: list[Stream]) -> None:
        """Steps the model while the expected gain is worth a step's time, or a fixed window is short."""
        policy = self.policy
        while streams:
            growth = {
                s: shaping.next_growth(s, model.deepest(s), policy.acceptance.value)
                for s in streams
            }
            wanted = {stream: own.guesses for stream, own in growth.items() if own.guesses}
            required = {s: own for s, own in wanted.items() if s.node_limit is not None}
            # The first step is always taken, since it is what measures acceptance.
            required |= {
                s: [s.tree.root] for s in streams if not (s.tree.root.expanded or s.copying)
            }
            price = (
                sum(stream.outlook.tokens_per_second for stream in streams)
                * policy.step_seconds.value
            )
            if not required and sum(own.gain for own in growth.values()) <= price:
                return
            usual = all(stream.uncomputed <= _AUTOMATIC_DEPTH for stream in streams)
            started = self._clock()
            streams = model.step(required | wanted)
            if streams and usual:
                policy.step_seconds.add_seconds(self._clock() - started)

    def _prefill(self, model: DraftModel) -> bool:
        behind = [
            s
            for s in self.streams
            if s.uses_model and s.uncomputed > (model.chunk_rows if s.started else 1)
        ]
        for stream in sorted(behind, key=lambda stream: stream.uncomputed):
            if not stream.copying and model.reserve(stream, self.streams) and stream.uncomputed > 1:
                model.prefill(stream, beside_target=stream.competes and not stream.started)
                return True
        return False

    def _ahead_until(self, stream: Stream, idle_seconds: float) -> float:
        """Drafting ahead is free on the draft's own hardware, and on shared cores while they idle."""
        if self._config.draft_ahead == "off":
            return 0.0
        if self._config.draft_ahead == "on" or not stream.competes:
            return math.inf
        return self._clock() + idle_seconds - self.policy.step_seconds.value

    def _draft_ahead(self, model: DraftModel) -> bool:
        now = self._clock()
        streams = [
            s
            for s in self.streams
            if now < s.ahead_until and not s.probe_rounds and self._can_guess(model, s)
        ]
        growth = {s: own for s in streams if (own := shaping.ahead_growth(s, model.deepest(s)))}
        grown = model.step(growth)
        for stream in grown:
            stream.unreported_seconds += self._clock() - now
        for stream in streams:
            if stream not in grown:
                stream.ahead_until = 0.0
            elif (
                len(window := shaping.ahead_window(stream, self.policy.worth_of_waiting.value))
                > len(stream.verifying)
                and window != stream.offered
            ):
                self._send(stream, window)
        return bool(grown)

    def _send(self, stream: Stream, guesses: list[Guess], must_answer: bool = False) -> None:
        if stream.node_limit is not None:
            max_wait = stream.max_wait
        elif stream.uses_model:
            max_wait = self.policy.model_wait(stream.outlook)
        elif stream.tree.hints and self.policy.rows_to_spare(stream.outlook):
            max_wait = self.policy.lookup_wait(
                stream.outlook, sum(guess.chance for guess in stream.verifying)
            )
        else:
            max_wait = 0.0
        stream.offered = guesses
        if not (guesses or must_answer or max_wait != stream.max_wait):
            return
        window = as_tree(guesses).to_window(len(stream.token_ids))
        stream.windows_sent += 1
        window.id = stream.windows_sent
        window.max_wait.CopyFrom(to_duration(max_wait))
        stream.max_wait, stream.sent_at[window.id] = max_wait, self._clock()
        seconds, stream.unreported_seconds = stream.unreported_seconds, 0.0
        stream.send(Offer(window, seconds))
