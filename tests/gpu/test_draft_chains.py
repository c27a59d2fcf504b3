"""A draft's chains of steps, which run on the device with one read-back at their end."""

import numpy as np
import pytest

from draftwire_accept import InputBatch, SamplingParams
from draftwire_draft.drafting.chains import chain_steps
from draftwire_draft.drafting.rounds import Rounds
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.runner import Runner
from draftwire_speculation.forest import Source
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.nodes import NODE
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.proposers.draft_chains import model_proposer
from tests.support.devices import reads_back
from tests.support.oracle import Oracle
from tests.support.simulation import Simulation
from tests.support.tiny import PROMPT, VOCABULARY

PARAMS = [
    SamplingParams(temperature=0.9, top_k=30, seed=2),
    SamplingParams(temperature=0),
    # The bias makes the token repeat, until the penalty for those in the chain outweighs it.
    SamplingParams(temperature=0, frequency_penalty=60, logit_bias={7: 100}),
]


def planted(runner):
    """Returns a proposer, its trees, and three nodes. The second lies below a guess from text."""
    inputs = InputBatch(3)
    model = model_proposer(runner, inputs)
    trees = GuessTrees(inputs)
    for params, length in zip(PARAMS, (2, 1, 3), strict=True):
        seq = inputs.add(params, PROMPT[:length], length)
        trees.add_sequence(seq, ())
        model.add_sequence(seq, ProposalContext(VOCABULARY))
        model.tables.open(seq)
    trees.max_depths[:] = 8
    trees.add_listed_continuations([(trees.indices(1)[0], [5, 9], 8)], Source.LOOKUP)
    return model, trees, np.array([trees.indices(0)[0], trees.indices(1)[2], trees.indices(2)[0]])


def first_choice(trees, node):
    children = np.flatnonzero(trees.nodes["parent"] == node)
    children = children[np.isin(children, trees.indices(trees.seqs_of(node)))]
    return children[trees.nodes["odds"][children].argmax()]


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_chains_give_the_trees_of_single_steps_with_one_read_back(device, target, graphs):
    runner = Runner(load_model(Checkpoint.find(target), device, graphs=graphs), 1 << 20, 8)
    steps = np.array([1, 2, 4])
    model, chained, tips = planted(runner)
    with reads_back() as reads:
        model.propose_chains(chained, tips, tips, steps)
    assert len(reads) == 1, reads

    model, stepped, tips = planted(runner)
    for step in range(steps.max()):
        model.propose(stepped, tips[steps > step])
        tips[steps > step] = [first_choice(stepped, tip) for tip in tips[steps > step]]
    assert stepped.path_to(tips[2])[:2] == [7, 7] != stepped.path_to(tips[2])[1:3]
    for seq in range(3):
        for field in ("token_id", "parent", "expanded", "p_path"):
            assert chained.tree(seq)[field] == pytest.approx(stepped.tree(seq)[field], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size"), [("llama", None), ("qwen3_5_text", 4)])
def test_a_window_takes_one_read_back_and_a_models_own_guesses_are_accepted(
    device, zoo, monkeypatch, family, size
):
    target = zoo.model(family)
    reads_by_round = []
    draft = Rounds.draft

    def counted(rounds, due):
        with reads_back() as reads:
            draft(rounds, due)
        reads_by_round.append(len(reads))

    monkeypatch.setattr(Rounds, "draft", counted)
    devices = {"device": str(device), "draft_device": str(device), "graphs": False}
    simulation = Simulation(target, target, lookup=False, cache_size=1 << 20, **devices)
    options = {"seed": 3, "temperature": 0.8, "ignore_eos": True}
    (run,), _ = simulation.run([PROMPT], max_tokens=11, max_draft_tokens=size, **options)
    assert run.output == Oracle(target).generate(PROMPT, 11, **options)
    assert max(reads_by_round) == 1
    assert len(run.verdicts) <= 5


def steps_for(*, row_cost=0.0, step_cost=0.05, fixed_size=0, depth=0, max_steps=8):
    """The first tip has an automatic window, and a second has a fixed one if `fixed_size` is set."""
    tips = np.zeros(1 + bool(fixed_size), NODE)
    tips["p_path"] = 1
    tips["depth"] = depth
    sizes = np.arange(17)
    costs = np.array([row_cost * sizes, np.where(sizes <= fixed_size, 0, np.inf)])[: len(tips)]
    limits = np.full(len(tips), max_steps)
    is_fixed = np.arange(len(tips)) == 1
    return chain_steps(tips, costs, limits, is_fixed, 0.5, step_cost * sizes[1:9]).tolist()


def test_a_chain_ends_where_the_next_guess_is_worth_less_than_its_row_and_its_step():
    # Guess n is accepted with probability 1 / 2**n.
    assert steps_for() == [4]
    assert steps_for(row_cost=0.1) == [2]
    assert steps_for(step_cost=5) == [1]
    assert steps_for(max_steps=3) == [3]


def test_a_fixed_window_gets_its_size_and_the_others_use_those_steps():
    assert steps_for(step_cost=5, fixed_size=6) == [6, 6]
    assert steps_for(step_cost=5, row_cost=0.1, fixed_size=6, depth=2) == [3, 4]
    assert steps_for(fixed_size=2, depth=2) == [4, 1]
