"""Passes that are launched before the last one is committed, as on a GPU."""

import random
from dataclasses import replace

import pytest

from draftwire_engine.runner import PendingPass
from tests.support.bench import Bench, right_for
from tests.support.tiny import PROMPT, VOCABULARY


class EagerDevice:
    """Computes each pass when it is launched, and counts those that came before a commit."""

    def __init__(self, bench):
        self.launched_ahead = 0
        self.fails_ahead = False
        self._launch = bench.engine.runner.launch
        self._is_uncommitted = False
        bench.engine.runner.launch = self
        tables = bench.scheduler.tables
        commit = tables.mark_computed

        def note_commit(seqs, num_computed):
            self._is_uncommitted = False
            commit(seqs, num_computed)

        tables.mark_computed = note_commit

    def __call__(self, batch):
        self.launched_ahead += self._is_uncommitted
        if self._is_uncommitted and self.fails_ahead:
            self.fails_ahead = False
            raise RuntimeError("a pass that was launched ahead fails")
        output = self._launch(batch).result()

        def result():
            self._is_uncommitted = True
            return output

        return PendingPass(result, is_done=lambda: True)


def test_a_plain_batch_is_launched_ahead_and_gives_the_same_tokens(target, oracle):
    bench = Bench(target)
    device = EagerDevice(bench)
    options = {"seed": 3, "ignore_eos": True, "frequency_penalty": 0.5, "top_logprobs": 2}
    runs = [bench.submit(PROMPT[index:], max_tokens=40, **options) for index in range(3)]
    bench.finish()
    del options["top_logprobs"]
    for index, run in enumerate(runs):
        assert run.output == oracle.generate(PROMPT[index:], 40, **options)
    assert device.launched_ahead > 35


@pytest.mark.parametrize("seed", range(6))
def test_requests_that_come_go_stop_and_are_preempted_keep_their_tokens(target, seed):
    def outputs(is_eager):
        rng = random.Random(seed)
        bench = Bench(target, max_running=4, cache_size=12 * 8192)
        device = EagerDevice(bench) if is_eager else None
        runs = []
        for index in range(8):
            stops = rng.sample(range(3, VOCABULARY), 2)
            prompt = [*PROMPT, 10 + index]
            runs.append(
                bench.submit(
                    prompt, seed=index, max_tokens=rng.randint(1, 70), stop_token_ids=stops
                )
            )
            for _ in range(rng.randrange(8)):
                bench.step()
            if device and index == 5:
                device.fails_ahead = True
        bench.finish()
        assert not device or device.launched_ahead
        return [(run.output, run.error) for run in runs]

    assert outputs(is_eager=True) == outputs(is_eager=False)


def test_the_other_groups_pass_is_launched_before_this_one_is_committed(target, oracle):
    bench = Bench(target)
    device = EagerDevice(bench)
    bench.engine.pacer._should_take_turns = lambda *_: True
    add = bench.engine.add
    bench.engine.add = lambda request: add(replace(request, max_wait=20))
    options = {"seed": 5, "ignore_eos": True}
    truths = [oracle.generate(PROMPT[index:], 60, **options) for index in range(4)]
    runs = [
        bench.submit(
            PROMPT[index:], right_for(truth, 2, 3), max_tokens=60, max_draft_tokens=3, **options
        )
        for index, truth in enumerate(truths)
    ]
    bench.finish()
    assert [run.output for run in runs] == truths
    assert device.launched_ahead > 20
    assert all(max(run.accepted) == 2 for run in runs)
