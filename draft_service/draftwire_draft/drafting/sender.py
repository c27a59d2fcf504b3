"""Turns chosen guesses into windows, and times their round trips."""

from __future__ import annotations

from collections.abc import Callable

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.records import DraftOutput
from draftwire_draft.drafting.streams import Streams
from draftwire_speculation.forest import Forest
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.windows import Verdicts, Windows

# How many windows can be on their way before a round trip goes unmeasured.
_TIMED_WINDOWS = 1024


class WindowSender:
    """Publishes one batch of windows for each verifier. It leaves out those that would say nothing."""

    def __init__(
        self,
        streams: Streams,
        trees: GuessTrees,
        publish: Callable[[DraftOutput], object],
        clock: Callable[[], float],
    ) -> None:
        self._streams = streams
        self._trees = trees
        self._publish = publish
        self._clock = clock
        self.newest_window_id = 0
        self._sent_at: dict[int, float] = {}
        self._round_trips: list[float] = []
        # Drafting that no output has accounted for yet.
        self.unreported_seconds = 0.0

    def send(self, seqs: Ints, nodes: Ints, max_waits: Floats, is_awaited: Bools) -> None:
        """Sends `nodes`, which are sorted by sequence, as the windows of `seqs`.

        An empty window goes only where it ends a wait, or changes the request's max_wait.
        """
        streams = self._streams
        trees = self._trees
        sources = trees.nodes["source"][nodes]
        guesses = Forest(*shaping.offer(trees.nodes, trees.sizes, seqs, nodes), sources)
        says_something = is_awaited | (max_waits != streams.max_waits[seqs])
        says_something[guesses.tree_ids] = True
        streams.max_waits[seqs] = max_waits

        request_ids = streams.request_ids[seqs].tolist()
        positions = streams.inputs.lengths[seqs]
        verifiers = streams.verifiers[seqs]
        for verifier in set(verifiers[says_something].tolist()):
            windows = Windows(request_ids, positions, max_waits, guesses, self._new_window_id())
            is_sent = says_something & (verifiers == verifier)
            if not is_sent.all():
                windows = windows.take(is_sent.nonzero()[0])
            self._publish(DraftOutput(windows, self.unreported_seconds, self._round_trips))
            self._round_trips = []
        self.unreported_seconds = 0.0

    def _new_window_id(self) -> int:
        self.newest_window_id += 1
        window_id = self.newest_window_id
        self._sent_at[window_id] = self._clock()
        self._sent_at.pop(window_id - _TIMED_WINDOWS, None)
        return window_id

    def round_trip(self, verdicts: Verdicts, received: float) -> float | None:
        """Returns the round trip of the newest window, if these verdicts are the first to echo it."""
        newest = verdicts.window_ids.argmax()
        sent_at = self._sent_at.pop(int(verdicts.window_ids[newest]), None)
        if sent_at is None:
            return None
        seconds = max(0.0, received - sent_at - float(verdicts.window_ages[newest]))
        if len(self._round_trips) < _TIMED_WINDOWS:
            self._round_trips.append(seconds)
        return seconds
