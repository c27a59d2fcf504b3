"""Reading a child service's log."""

import logging

import pytest

from draftwire_cli.service_logs import LogEntry
from draftwire_serving.telemetry.logs import JsonFormatter


def test_a_record_keeps_its_level_its_whole_message_and_its_exception():
    exception = (ValueError, ValueError("the cause"), None)
    record = logging.LogRecord("a", logging.ERROR, "", 0, "first: line\nsecond", (), exception)
    entry = LogEntry.parse(JsonFormatter().format(record))
    assert entry == LogEntry(logging.ERROR, "first: line\nsecond\nValueError: the cause")
    assert not entry.is_progress


@pytest.mark.parametrize("line", ["Segmentation fault", "", "7", '{"level": "LOUD"}'])
def test_any_other_line_is_shown_as_a_warning(line):
    assert LogEntry.parse(line) == LogEntry(logging.WARNING, line)
