"""Logs the changes in a verifier's state."""

from __future__ import annotations

import logging
from collections import deque

from draftwire_draft.fleet.replica import Replica
from draftwire_serving.handshakes import tls_hint

logger = logging.getLogger(__name__)

_REMEMBERED_STATES = 8


class StateLog:
    """Logs each state of a replica once, until the replica fails or recovers.

    One outage can have several errors that alternate, such as one for IPv4 and one for IPv6.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._was_suspect = False
        self._logged: deque[str] = deque(maxlen=_REMEMBERED_STATES)

    def report(self, state: str, is_starting: bool) -> None:
        """Takes a poll's result. `is_starting` says that no verifier has answered yet."""
        replica = self._replica
        if replica.suspect != self._was_suspect:
            self._was_suspect = replica.suspect
            self._logged.clear()
        if state in self._logged:
            return
        self._logged.append(state)
        if hint := tls_hint(state, replica.name, "--verifier-"):
            logger.warning("The verifier at %s %s (%s)", replica.name, state, hint)
            return
        # At start-up it is normal for a verifier to be still loading.
        level = logging.WARNING if replica.suspect and not is_starting else logging.INFO
        logger.log(level, "The verifier at %s %s", replica.name, state)
