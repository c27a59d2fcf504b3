"""A launcher for `Service`: `python slowed.py SECONDS COMMAND...` makes each pass that much longer."""

import sys
import time

from draftwire_cli.main import main
from draftwire_engine.runner import Runner
from draftwire_verifier import server

build_engine, forward = server.build_engine, Runner.forward


def slowed(*arguments):
    built = build_engine(*arguments)
    Runner.forward = lambda *arguments: time.sleep(float(sys.argv[1])) or forward(*arguments)
    return built


server.build_engine = slowed
main(sys.argv[-1:])
