"""The verifier's engine stepped by hand, with scripted drafters and no sockets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftwire import build_request
from draftwire.errors import RequestError
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart, Window
from draftwire_serving import wire
from draftwire_verifier.api.admission import admit
from draftwire_verifier.api.generation import error_for
from draftwire_verifier.api.window_checks import as_batch, check_shape, check_windows
from draftwire_verifier.core.records import NewRequest
from draftwire_verifier.loading import build_engine, load_target
from tests.support.services import verifier_config
from tests.support.tiny import VOCABULARY


@dataclass(frozen=True)
class Tree:
    token_ids: Sequence[int] = ()
    parents: Sequence[int] = ()
    confidences: Sequence[float] = ()

    def at(self, position):
        return Window(position=position, **vars(self))


def checked(window, request_id, committed_length, info=None):
    """Returns a window as the engine takes it, or raises what the service would."""
    info = info or GetModelInfoResponse(vocabulary_size=1000, max_wait={"seconds": 20})
    batch = as_batch(window, request_id)
    check_shape(batch)
    windows, errors = check_windows(
        batch, [request_id], [committed_length], info, bool(window.confidences)
    )
    if errors:
        raise errors[0]
    return windows


def chain(token_ids):
    return Tree(list(token_ids), list(range(-1, len(token_ids) - 1)))


def wrong(token):
    return (token + 1) % VOCABULARY


def right_for(truth, correct, size):
    """A drafter whose chains of `size` have `correct` right guesses, then wrong ones."""

    def guess(output):
        ahead = truth[len(output) : len(output) + size]
        return chain(ahead[:correct] + [wrong(token) for token in ahead[correct:]])

    return guess


def second_siblings(truth, depth):
    """A drafter whose right guess always comes after a wrong sibling."""

    def guess(output):
        token_ids, parents, parent = [], [], -1
        for token in truth[len(output) : len(output) + depth]:
            token_ids += [wrong(token), token]
            parents += [parent, parent]
            parent = len(token_ids) - 1
        return Tree(token_ids, parents)

    return guess


def start_message(prompt, output=(), **options):
    request = build_request(prompt, **options)
    return VerifyStart(
        prompt_token_ids=prompt,
        output_token_ids=output,
        sampling=request.sampling,
        stopping=request.stopping,
        speculation=request.speculation,
        cache_salt=request.cache_salt,
        prompt_logprobs=options.get("prompt_logprobs"),
    )


@dataclass
class Run:
    request: NewRequest
    drafter: object = None
    verdicts: list = field(default_factory=list)
    error: RequestError | None = None
    prompt_logprobs: list = field(default_factory=list)

    @property
    def length(self):
        return len(self.request.token_ids) + len(self.output)

    @property
    def output(self):
        return [token for verdict in self.verdicts for token in wire.committed_ids(verdict)]

    @property
    def accepted(self):
        return [len(verdict.accepted_token_ids) for verdict in self.verdicts]

    @property
    def done(self):
        return bool(self.error or (self.verdicts and self.verdicts[-1].finish_reason))


class Bench:
    def __init__(self, target, **settings):
        self.target = load_target(verifier_config(target, **settings))
        self.engine = build_engine(self.target, self._deliver)
        self.scheduler = self.engine.scheduler
        self.runs = []
        self._request_ids = itertools.count(1)

    def submit(self, prompt, drafter=None, **options):
        start = start_message(prompt, **options)
        request = admit(next(self._request_ids), start, self.target.info, self.target.banned_ids)
        self.engine.add(request)
        self.runs.append(Run(request, drafter))
        return self.runs[-1]

    def offer(self, run, window):
        windows = checked(window, run.request.request_id, run.length, self.target.info)
        self.engine.offer_windows(windows)

    def _deliver(self, output):
        runs = {run.request.request_id: run for run in self.runs}
        for piece in output.prompt_logprobs:
            runs[piece.request_id].prompt_logprobs.append(piece)
        if verdicts := output.verdicts:
            outlook = output.cost_model.outlook(1)
            for row, request_id in enumerate(verdicts.request_ids):
                runs[request_id].verdicts.append(wire.verdict_message(verdicts, row, outlook))
        for failure in output.failures:
            runs[failure.request_id].error = error_for(failure)

    def step(self):
        """Returns whether a pass ran."""
        self.runs = [run for run in self.runs if not run.done]
        for run in self.runs:
            if run.drafter:
                self.offer(run, run.drafter(run.output).at(run.length))
        ran = self.engine.step() == 0
        self.engine.flush()
        self.scheduler.tables.check_integrity()
        return ran

    def finish(self):
        while self.step():
            pass
        assert all(run.done for run in self.runs)

    def generate(self, prompt, drafter=None, **options):
        run = self.submit(prompt, drafter, **options)
        self.finish()
        return run
