"""History lookup: the index by itself, and whole generations on the simulated clock."""

import random

import numpy as np
import pytest

from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig
from draftwire_speculation.jit import compile_kernels
from draftwire_speculation.proposers.history import ReplyHistory
from tests.support.simulation import Simulation
from tests.support.tiny import PROMPT

SAMPLED = {"temperature": 2, "seed": 5, "ignore_eos": True, "max_tokens": 120}


def look_up(history, owner, suffix, count=8):
    compile_kernels()
    padded = ([-1] * 16 + suffix)[-16:]
    token_ids, counts, lengths = history.look_up(np.array([owner]), np.array([padded]), count)
    return token_ids[0, : counts[0]].tolist(), int(lengths[0])


def add(history, owner, text):
    compile_kernels()
    history.add(owner, np.array(text))


def test_the_longest_match_wins_and_a_guess_stops_at_the_end_of_its_reply():
    history = ReplyHistory(1 << 20)
    add(history, 1, [*range(1, 9), 50, 51])
    add(history, 1, [5, 6, 7, 8, 60])
    assert look_up(history, 1, [*range(1, 9)]) == ([50, 51], 8)
    assert look_up(history, 1, [9, 5, 6, 7, 8]) == ([60], 4)
    assert look_up(history, 1, [9, 6, 7, 8]) == ([], 0)
    assert look_up(history, 3, [*range(1, 9)]) == ([], 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_full_ring_keeps_its_size_and_gives_an_owner_only_its_own_text(seed):
    rng = random.Random(seed)
    max_bytes = 200 * 32
    history = ReplyHistory(max_bytes)
    texts = {1: [], 3: []}
    num_found = 0
    for _ in range(300):
        owner = rng.choice([1, 3])
        text = "".join(rng.choices("01", k=rng.choice([1, 5, 40, 199, 450])))
        add(history, owner, list(map(int, text)))
        texts[owner].append(text)
        asker = rng.choice([1, 3])
        suffix = rng.choices([0, 1], k=16)
        guesses, length = look_up(history, asker, suffix, count=30)
        if guesses:
            num_found += 1
            repeated = "".join(map(str, suffix[-length:] + guesses))
            assert any(repeated in own_text for own_text in texts[asker])
    assert num_found > 50
    assert history.nbytes <= max_bytes


def test_new_replies_push_out_the_oldest():
    history = ReplyHistory(1000 * 32)
    replies = [[*range(100 * number, 100 * number + 99)] for number in range(15)]
    for reply in replies:
        add(history, 1, reply)
    is_found = [look_up(history, 1, reply[:20], 2)[0] == reply[20:22] for reply in replies]
    assert not any(is_found[:5])
    assert all(is_found[-5:])


def test_a_repeated_reply_is_guessed_under_its_own_salt_and_no_other(target):
    simulation = Simulation(
        target, None, pass_seconds=lambda rows: 0.1 + 1e-3 * rows, lookup=False, history_lookup=True
    )

    def generate(salt):
        (run,), _ = simulation.run([PROMPT], cache_salt=salt, **SAMPLED)
        return run

    first = generate("a")
    repeated = generate("a")
    stranger = generate("b")
    assert first.output == repeated.output == stranger.output
    assert len(repeated.output) / len(repeated.verdicts) >= 4
    for run in (first, stranger):
        assert not any(verdict.verified_nodes for verdict in run.verdicts)


def test_a_reply_is_recorded_up_to_its_last_token(target):
    simulation = Simulation(target, None, lookup=False, history_lookup=True)
    (short,), _ = simulation.run([PROMPT], **SAMPLED | {"max_tokens": 20})
    (longer,), _ = simulation.run([PROMPT], max_draft_tokens=32, **SAMPLED | {"max_tokens": 40})
    assert longer.output[:20] == short.output
    # The first token comes from the prefill, and the other 19 are one window.
    assert longer.verdicts[1].verified_nodes == 19


def test_a_size_needs_the_lookup_and_a_sane_value():
    with pytest.raises(StartupError, match="--history-size needs --history-lookup"):
        DraftConfig(history_size="1GiB")
    with pytest.raises(StartupError, match="from 1MiB to 8GiB"):
        DraftConfig(history_lookup=True, history_size="64")
