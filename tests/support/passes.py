"""The one place where tests get between an engine and its forward passes."""

import threading
import time
from contextlib import contextmanager

from draftwire_engine.runner import ForwardOutput, PendingPass


class Intercept:
    """Sends each of a runner's passes through `hook(segments, run)`, which returns the logits.

    `run()` runs the real pass. The hook is in place at once, and until a `with` block on it ends.
    """

    def __init__(self, runner, hook):
        self._runner = runner
        self._launch = launch = runner.launch

        def intercepted(batch):
            def run():
                return launch(batch).result().logits

            return PendingPass(lambda: ForwardOutput(hook(batch.segments, run)))

        runner.launch = intercepted

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.launch = self._launch


def observe_passes(runner, observer):
    """Calls `observer(segments)` before each pass. It may record, wait or raise."""

    def hook(segments, run):
        observer(segments)
        return run()

    return Intercept(runner, hook)


def delay_passes(runner, seconds):
    return observe_passes(runner, lambda segments: time.sleep(seconds))


def fail_passes(runner):
    return observe_passes(runner, lambda segments: 1 / 0)


@contextmanager
def passes_held(verifier, after=0):
    """Lets `after` passes run, then holds the next until the block ends. Yields an event for that."""
    allowed = threading.Semaphore(after)
    held = threading.Event()

    def hold(segments):
        if not allowed.acquire(blocking=False):
            held.set()
            allowed.acquire()

    try:
        with observe_passes(verifier.engine.runner, hold):
            yield held
    finally:
        allowed.release(1000)
