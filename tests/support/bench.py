"""The verifier's engine stepped by hand, with scripted drafters and no sockets."""

from dataclasses import dataclass, field

from draftwire import build_request
from draftwire.errors import RequestError
from draftwire.v1.verifier_pb2 import VerifyStart
from draftwire_draft.text.transcript import committed_ids
from draftwire_speculation.tree import Tree
from draftwire_verifier.api.admission import admit
from draftwire_verifier.core.sequence import Hint
from draftwire_verifier.server import build_engine
from tests.support.services import verifier_config
from tests.support.tiny import VOCABULARY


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
    )


@dataclass
class Run:
    drafter: object = None
    request: object = None
    verdicts: list = field(default_factory=list)
    error: RequestError | None = None

    def deliver(self, message):
        if isinstance(message, RequestError):
            self.error = message
        else:
            self.verdicts.append(message)
            self.request.verdicts_written += 1

    @property
    def output(self):
        return [token for verdict in self.verdicts for token in committed_ids(verdict)]

    @property
    def accepted(self):
        return [len(verdict.accepted_token_ids) for verdict in self.verdicts]

    @property
    def done(self):
        return bool(self.error or (self.verdicts and self.verdicts[-1].finish_reason))


class Bench:
    def __init__(self, target, **settings):
        self.target, self.engine = build_engine(verifier_config(target, **settings))
        self.scheduler = self.engine.scheduler
        self.runs = []

    def submit(self, prompt, drafter=None, **options):
        run = Run(drafter)
        run.request = admit(start_message(prompt, **options), self.target, run.deliver)
        self.engine.add(run.request)
        self.runs.append(run)
        return run

    def step(self):
        self.runs = [run for run in self.runs if not run.done]
        for run in self.runs:
            if run.drafter:
                self.engine.offer(
                    run.request, Hint(len(run.request.token_ids), run.drafter(run.output))
                )
        ran = self.engine.step()
        self.scheduler.allocator.check_integrity(
            request.table for request in self.scheduler.running
        )
        return ran

    def finish(self):
        while self.step():
            pass
        assert all(run.done for run in self.runs)

    def generate(self, prompt, drafter=None, **options):
        run = self.submit(prompt, drafter, **options)
        self.finish()
        return run
