"""A launcher for `Service`: `python slowed.py SECONDS COMMAND...` makes each pass that much longer."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from draftwire_cli.main import main
from draftwire_verifier.core.engine import Engine
from tests.support.passes import delay_passes

run = Engine.run


def run_slowly(engine):
    with delay_passes(engine.runner, float(sys.argv[1])):
        run(engine)


Engine.run = run_slowly
main(sys.argv[-1:])
