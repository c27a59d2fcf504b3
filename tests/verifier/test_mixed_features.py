"""All of the engine's features at once, drawn at random, in a cache that is too small for them.

Whatever happens around a request, it gets the tokens and scores that it gets alone and with no guess.
"""

import itertools
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from draftwire_engine.runner import PendingPass
from draftwire_verifier.api.admission import admit
from draftwire_verifier.core.records import NewRequest
from draftwire_verifier.core.token_rules import ThinkingBudget
from tests.heads.checkpoints import FITTING, FIXTURES, with_mtp
from tests.heads.test_models import MTP_FAMILIES
from tests.support.bench import Bench, Run, right_for, second_siblings, start_message

# Ids that all the models have, and that leave room for a wrong guess.
TOKENS = range(3, 62)
# Its embedding is NaN. No reply has it, but a guess or the end of a prompt may.
POISON = 62
REQUEST_IDS = itertools.count(1)
MAX_LENGTH = 80
MAX_STEPS = 1000
# The family, its settings, the head, and a cache of about ten blocks.
SETUPS = {
    "llama": ("llama", {}, None, 80_000),
    "llama with EAGLE-3": ("llama", {}, "eagle3", 120_000),
    "windows": ("gemma3_text", {"sliding_window": 20}, None, 80_000),
    "windows with EAGLE-3": ("gemma3_text", {"sliding_window": 20}, "eagle3", 120_000),
    "only windows": ("mistral", {"sliding_window": 20}, None, 70_000),
    "only windows with DSpark": ("mistral", {"sliding_window": 20}, "dspark", 120_000),
    "hybrid": ("qwen3_5_text", {"num_hidden_layers": 3}, None, 90_000),
    "hybrid with MTP": ("qwen3_5_text", MTP_FAMILIES["qwen3_5_text"], "mtp", 120_000),
}
QUICK = ("windows with EAGLE-3", "hybrid with MTP")
SEEDS = range(3)


@dataclass(frozen=True)
class Case:
    """A request, and what plain decoding gives it."""

    request: NewRequest
    output: list[int]
    scores: np.ndarray  # of the prompt, from its second token on


class UnreliableDevice:
    """Runs passes as a GPU does if `is_eager`. Some fail once they have written to the cache."""

    def __init__(self, bench, rng, monkeypatch):
        self.is_eager = rng.random() < 0.7
        # The requests that make every pass with them fail.
        self.doomed = set()
        # The number of passes depends on their measured cost, and must not change the traffic.
        self._rng = random.Random(rng.random())
        self._request_ids = bench.engine.sequences.request_ids
        self._launch = bench.engine.runner.launch
        monkeypatch.setattr(bench.engine.runner, "launch", self)

    def __call__(self, batch):
        output = self._launch(batch).result()
        request_ids = [] if batch.seqs is None else self._request_ids[batch.seqs].tolist()
        is_unlucky = len(request_ids) > 1 and self._rng.random() < 0.06

        def result():
            if is_unlucky or self.doomed.intersection(request_ids):
                raise RuntimeError("the pass failed")
            return output

        return PendingPass(result, (lambda: True) if self.is_eager else None)


def request_for(bench, prompt, **options):
    start = start_message(prompt, ignore_eos=True, **options)
    return admit(0, start, bench.target.info, frozenset({POISON}))


def submit(bench, request, drafter=None, **changes):
    run = Run(replace(request, request_id=next(REQUEST_IDS), **changes), drafter)
    bench.engine.add(run.request)
    bench.runs.append(run)
    return run


def decode_alone(bench, request):
    run = submit(bench, request, cache_salt="alone", max_draft_tokens=0, prompt_logprobs=0)
    bench.finish()
    assert not run.error
    return Case(request, run.output, scores_of(run))


def scores_of(run):
    pieces = run.prompt_logprobs
    starts = np.cumsum([run.request.prompt_logprobs_from, *(len(piece.ranks) for piece in pieces)])
    assert [piece.position for piece in pieces] == starts[:-1].tolist()
    return np.concatenate([[], *(piece.values[:, 0] for piece in pieces)])


def draw_cases(bench):
    """The prompts share prefixes, and end before, at and after the end of a block."""
    rng = random.Random(0)
    text = rng.choices(TOKENS, k=64)
    cases = []
    for seed, (shared, own) in enumerate(((1, 0), (16, 0), (17, 14), (33, 0), (32, 0), (64, 7))):
        prompt = text[:shared] + rng.choices(TOKENS, k=own)
        # At this temperature the noise decides so much that a random head is often right.
        options = {"temperature": 1.5, "seed": seed, "frequency_penalty": 0.3 * (seed % 2)}
        # Replies outgrow the spare block that admission leaves them, which causes preemption.
        max_tokens = min(rng.randint(40, 56), MAX_LENGTH - len(prompt))
        request = request_for(bench, prompt, max_tokens=max_tokens, **options)
        case = decode_alone(bench, request)
        if seed % 3 == 1:
            rules = {
                "bad_words": (tuple(case.output[3:5]),),
                "thinking_budget": ThinkingBudget(9, (), (7, 8)),
            }
            case = decode_alone(bench, replace(request, **rules))
        cases.append(case)
    # The next turn of a conversation, whose prefix includes a reply.
    prompt = [*cases[3].request.token_ids, *cases[3].output, 5]
    return [*cases, decode_alone(bench, request_for(bench, prompt, max_tokens=8, seed=9))]


@pytest.fixture(scope="module")
def setups(zoo, tmp_path_factory):
    """Returns a function that loads a setup's engine and cases, once."""
    loaded = {}

    def load(name):
        family, shape, head, cache_size = SETUPS[name]
        shape = shape | {"nan_token": POISON, "tie_word_embeddings": False}
        settings = {"cache_size": cache_size, "max_running": 4, "max_batch_rows": 40}
        if head == "mtp":
            folder = with_mtp(zoo, tmp_path_factory.mktemp("mixed") / "target", family, **shape)
            settings["draft_head"] = head
        else:
            folder = zoo.model(family, **FITTING | {"num_hidden_layers": 2} | shape)
            if head:
                settings |= {"draft_head": str(FIXTURES / head), "draft_head_taps": "0,1,1"}
        bench = Bench(folder, **settings)
        assert any(vars(bench.target.runner.cache.pools).values()) == (family != "llama")
        return bench, draw_cases(bench)

    return lambda name: loaded.get(name) or loaded.setdefault(name, load(name))


class Traffic:
    """Starts, resumes, preempts and cancels requests at random, and remembers what each should get."""

    def __init__(self, bench, cases, rng, device, salts):
        self.started = []  # each run, with its case
        self.cancelled = set()
        self.poisoned = set()
        self.max_wait = rng.choice((0, 20))
        self._bench = bench
        self._cases = cases
        self._rng = rng
        self._device = device
        self._salts = salts

    def start(self):
        rng = self._rng
        case = rng.choice(self._cases)
        request = case.request
        resumed = rng.choice((0, 0, 0, rng.randrange(len(case.output))))
        ahead = [token % TOKENS.stop for token in case.output[resumed:]]
        drafter = rng.choice((None, right_for(ahead, 18, 20), second_siblings(ahead, 3)))
        token_ids = request.token_ids + case.output[:resumed]
        is_poisoned = rng.random() < 0.1
        run = submit(
            self._bench,
            request,
            drafter,
            token_ids=[*token_ids[:-1], POISON] if is_poisoned else token_ids,
            cache_salt=rng.choice(self._salts),
            priority=rng.choice((-1, 0, 0, 1)),
            max_draft_tokens=rng.choice((None, 0, 5, 20)),
            max_wait=self.max_wait if drafter else 0,
            prompt_logprobs=rng.choice((None, None, 1)),
            prompt_logprobs_from=rng.choice((1, rng.randint(1, request.prompt_length))),
        )
        if is_poisoned:
            self.poisoned.add(run.request.request_id)
        elif rng.random() < 0.05:
            self._device.doomed.add(run.request.request_id)
        self.started.append((run, case))

    def cancel(self):
        run, _ = self._rng.choice(self.started[-6:])
        self.cancelled.add(run.request.request_id)
        self._bench.engine.cancel([run.request.request_id])

    def preempt(self):
        """Preempts any running request at the next step, as if the cache had run out."""
        engine = self._bench.engine
        share = self._rng.random()

        def command():
            if running := engine.scheduler.running.tolist():
                engine.scheduler._preempt(running[int(share * len(running))], engine._output)

        engine._inbox.put(command)

    def check(self, run, case):
        request = run.request
        if request.request_id in self.poisoned:
            assert not run.output
            assert run.error or request.request_id in self.cancelled
            return
        output = case.output[len(request.token_ids) - request.prompt_length :]
        scores = case.scores[request.prompt_logprobs_from - 1 :]
        if request.prompt_logprobs is None:
            scores = scores[:0]
        if request.request_id in self._device.doomed | self.cancelled:
            output = output[: len(run.output)]
            scores = scores[: len(scores_of(run))]
            assert run.error or request.request_id in self.cancelled
        else:
            assert not run.error
        assert run.output == output
        assert scores_of(run) == pytest.approx(scores, abs=2e-3)
        if run.verdicts:
            assert run.verdicts[-1].cached_tokens <= self._longest_shared_prefix(request)

    def _longest_shared_prefix(self, request):
        """Returns the most tokens that a request has in common with any other of its salt."""
        longest = 0
        for other, case in self.started:
            if other.request is not request and other.request.cache_salt == request.cache_salt:
                pairs = zip(case.request.token_ids + case.output, request.token_ids, strict=False)
                same = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
                longest = max(longest, len(list(same)))
        return longest


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=() if name in QUICK and not seed else pytest.mark.slow)
        for name in SETUPS
        for seed in SEEDS
    ],
)
def test_every_request_gets_its_own_tokens_and_nothing_is_left_held(
    setups, name, seed, monkeypatch, caplog
):
    bench, cases = setups(name)
    engine = bench.engine
    rng = random.Random(f"{name} {seed}")
    device = UnreliableDevice(bench, rng, monkeypatch)
    traffic = Traffic(bench, cases, rng, device, salts=[f"{seed}"] * 3 + [f"other {seed}"])
    if traffic.max_wait:
        monkeypatch.setattr(engine.pacer, "_should_take_turns", lambda *_: True)

    for _ in range(20):
        traffic.start()
        for _ in range(rng.choice((0, 0, 1, 3, 12))):
            bench.step()
        if rng.random() < 0.2:
            traffic.cancel()
        if rng.random() < 0.5:
            traffic.preempt()
    for _ in range(MAX_STEPS):
        if not bench.step() and not engine.sequences.seq_of:
            break
    bench.runs.clear()

    assert not engine.sequences.seq_of
    # The output is right without a head, so its failure would otherwise go unseen.
    assert not [message for message in caplog.messages if "head failed" in message]
    for run, case in traffic.started:
        traffic.check(run, case)
    assert bench.scheduler.tables.usage == 0
    assert not len(engine.sequences.guesses())
    verdicts = [verdict for run, _ in traffic.started for verdict in run.verdicts]
    assert any(verdict.accepted_token_ids for verdict in verdicts)
    assert any(verdict.preemptions for verdict in verdicts)
