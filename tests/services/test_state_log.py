"""What the draft service logs about a verifier that comes and goes."""

import logging
from types import SimpleNamespace

from draftwire_draft.fleet.state_log import StateLog


def test_each_state_is_logged_once_for_each_outage(caplog):
    caplog.set_level(logging.INFO, StateLog.__module__)
    replica = SimpleNamespace(name="v:1", suspect=False)
    log = StateLog(replica)
    polls = ["loading", "loading", "up", "up", "IPv4", "IPv6", "IPv4", "IPv6", "up", "IPv4"]
    for index, state in enumerate(polls):
        replica.suspect = state != "up"
        log.report(state, is_starting=index < polls.index("up"))
    assert [(record.levelname, record.args[1]) for record in caplog.records] == [
        ("INFO", "loading"),
        ("INFO", "up"),
        ("WARNING", "IPv4"),
        ("WARNING", "IPv6"),
        ("INFO", "up"),
        ("WARNING", "IPv4"),
    ]
