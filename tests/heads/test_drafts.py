"""In a busy engine, every candidate is what the head would rank if it read the text from scratch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from draftwire_accept.noise import gumbel
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.heads.runners import StepRunner
from draftwire_engine.taps import FINAL
from draftwire_speculation.forest import Forest
from draftwire_speculation.merging import merge
from draftwire_verifier.core.head.candidates import CANDIDATES
from tests.heads.checkpoints import FITTING, FIXTURES, with_mtp
from tests.heads.test_models import MTP_FAMILIES, found, runner_for
from tests.support.bench import Bench, second_siblings
from tests.support.oracle import Oracle

TEMPERATURE = 0.7
PREFIX = [(index * 7 + 3) % 60 + 3 for index in range(19)]


class Reference:
    """Runs the head on stock transformers' hidden states, with nothing kept between calls."""

    def __init__(self, target, head, taps):
        self._model = AutoModelForCausalLM.from_pretrained(target).get_decoder()
        self._runner = runner_for(found(head, target, taps=taps), "torch", blocks=8)

    @torch.no_grad()
    def taps(self, text):
        states = self._model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        taps = self._runner.checkpoint.taps
        return torch.cat([states[-1 if tap == FINAL else tap][0] for tap in taps], dim=-1)

    def logits(self, text, taps, path):
        runner = self._runner
        anchor = len(text) - 1
        if isinstance(runner, StepRunner):
            segment = Segment(range(8), 0, text[1:], (), [anchor - 1])
            logits, features = runner.step(Batch.of([segment]), runner.project(taps))
            for depth, token_id in enumerate(path):
                segment = Segment(range(8), anchor + depth, [token_id], (), [0])
                logits, features = runner.step(Batch.of([segment]), features)
            return logits[0]
        runner.store(taps, np.array(text[1:]), np.arange(anchor), np.arange(anchor))
        _, logits = runner.fill(Batch.of([Segment(range(8), anchor, text[-1:])]))
        return runner.logits_after(logits[[len(path)]], np.array([*text, *path][-1:]))[0]


def path_to(trees, node):
    return [*path_to(trees, trees.parents[node]), int(trees.token_ids[node])] if node >= 0 else []


def record_drafts(bench):
    """Returns a list that gets each draft: its text, its seed, and the children below each path."""
    drafts = []
    grow = bench.engine.head._grower.grow
    inputs = bench.engine.sequences.inputs

    def recording(rows, outlook):
        trees = grow(rows, outlook)
        for seq in rows.seqs.tolist():
            children = {}
            for node in np.flatnonzero(trees.tree_ids == seq):
                *path, token_id = path_to(trees, node)
                children.setdefault(tuple(path), []).append(token_id)
            drafts.append((inputs.tokens(seq).tolist(), inputs.params[seq].seed, children))
        return trees

    bench.engine.head._grower.grow = recording
    return drafts


def assert_drafts_from_scratch(target, head, max_tokens=22, seeds=3, taps=(), **settings):
    """Prompts come in chunks and share a prefix, and a drafter's accepted paths leave gaps."""
    if taps:
        settings["draft_head_taps"] = ",".join(map(str, taps))
    bench = Bench(target, draft_head=head, max_batch_rows=24, max_running=4, **settings)
    drafts = record_drafts(bench)
    oracle = Oracle(target)
    runs = []
    for seed in range(seeds):
        prompt = PREFIX + [4 + seed] * (1 + 6 * seed)
        options = {"temperature": TEMPERATURE, "seed": seed, "ignore_eos": True}
        truth = oracle.generate(prompt, max_tokens, **options)
        drafter = second_siblings([token % 63 for token in truth], 2) if seed else None
        run = bench.submit(prompt, drafter, max_tokens=max_tokens, max_draft_tokens=7, **options)
        runs.append((run, truth))
    bench.finish()
    assert [run.output for run, _ in runs] == [truth for _, truth in runs]

    reference = Reference(target, head, taps)
    for text, seed, children in drafts:
        taps = reference.taps(text)
        for path, token_ids in children.items():
            logits = reference.logits(text, taps, path)
            noise = gumbel(seed, 0, len(text) + len(path), len(logits))
            scores = logits / TEMPERATURE + noise
            assert scores.topk(CANDIDATES).indices.tolist() == token_ids
    assert max(len(path) for *_, children in drafts for path in children) >= 2
    return bench, [run for run, _ in runs]


@pytest.mark.parametrize(
    "name", ["eagle3", pytest.param("eagle3_deep", marks=pytest.mark.slow), "dflash", "dspark"]
)
def test_a_random_head_drafts_as_from_scratch_and_changes_no_text(fitting_target, name):
    _, runs = assert_drafts_from_scratch(fitting_target, str(FIXTURES / name))
    assert max(runs[1].accepted) >= 2
    assert runs[2].verdicts[0].cached_tokens == 16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_head_sees_all_the_context_of_a_target_that_has_sliding_windows(zoo, family):
    shape = FITTING | {"num_hidden_layers": 2}
    head = str(FIXTURES / "dspark")
    assert_drafts_from_scratch(zoo.model(family, **shape), head, taps=(0, 1, 1))


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        *(
            pytest.param(family, marks=pytest.mark.slow)
            for family in MTP_FAMILIES
            if family != "qwen3_5_text"
        ),
    ],
)
def test_mtp_drafts_as_from_scratch_and_changes_no_text(zoo, family, tmp_path):
    target = with_mtp(zoo, tmp_path / "target", family, **MTP_FAMILIES[family])
    assert_drafts_from_scratch(target, "mtp", max_tokens=10)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("head", ["mtp", "dspark"])
def test_a_head_runs_beside_a_16_bit_target(zoo, head, dtype, tmp_path):
    if head == "mtp":
        target = with_mtp(zoo, tmp_path / "target", "deepseek_v3", dtype=torch.bfloat16)
    else:
        target = zoo.model(**FITTING, dtype=torch.bfloat16)
        head = str(FIXTURES / head)
    bench = Bench(target, draft_head=head, dtype=dtype)
    run = bench.generate(PREFIX, max_tokens=12, max_draft_tokens=4, ignore_eos=True)
    assert len(run.output) == 12
    assert run.verdicts[1].verified_nodes == 4


def forest_of(paths):
    """Takes each node's p_given_parent by (tree, token, token, ...)."""
    order = sorted(paths, key=len)
    columns = [
        [path[0] for path in order],
        [order.index(path[:-1]) if len(path) > 2 else -1 for path in order],
        [path[-1] for path in order],
        [len(path) - 2 for path in order],
    ]
    probabilities = np.array([paths[path] for path in order], float)
    return Forest(*(np.array(column, np.int64) for column in columns), probabilities)


def paths_of(forest):
    paths = [(forest.tree_ids[node], *path_to(forest, node)) for node in range(len(forest))]
    assert len(set(paths)) == len(paths)
    assert [len(path) - 2 for path in paths] == forest.depths.tolist()
    return dict(zip(paths, forest.p_given_parent.tolist(), strict=True))


def test_agreeing_sources_raise_a_guess_and_rivals_share_their_chance():
    window = forest_of({(0, 5): 0.5, (0, 5, 6): 0.75, (1, 5): 0.3})
    head = forest_of({(0, 5): 0.5, (0, 5, 7): 0.5, (0, 5, 7, 6): 0.4, (2, 5): 0.2})
    expected = {(0, 5): 2 / 3, (0, 5, 6): 0.6, (0, 5, 7): 0.2, (0, 5, 7, 6): 0.4, (1, 5): 0.3}
    assert paths_of(merge(window, head)) == pytest.approx(expected | {(2, 5): 0.2})


PATHS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=5).map(tuple), max_size=8)


@given(PATHS, PATHS)
def test_a_merge_has_each_path_of_either_source_once(first, second):
    first, second = (
        {path[:end]: 0.3 for path in paths for end in range(2, len(path) + 1)}
        for paths in (first, second)
    )
    window = forest_of(first)
    merged = merge(window, forest_of(second))
    assert paths_of(merged).keys() == first.keys() | second.keys()
    assert (merged.parents < np.arange(len(merged))).all()
    assert paths_of(window) == first
