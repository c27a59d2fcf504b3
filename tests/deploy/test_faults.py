import pytest

from benchmarks.faults.run import ROUND_SIZE, run

pytestmark = pytest.mark.slow


def test_the_short_fault_run_has_every_fault_and_loses_nothing():
    report = run(rounds=4, seed=0, log=print)
    assert report.problems() == []
    assert (report.outcomes, len(report.faults)) == ({"right": 4 * ROUND_SIZE}, 8)
    assert min(report.failovers, report.resumed) > 0
