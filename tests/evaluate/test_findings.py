"""The verdicts, from made-up timings."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest

from draftwire import GenerateResponse
from draftwire.v1.generation_pb2 import GenerationFinish
from draftwire_cli.evaluate import report, tables
from draftwire_cli.evaluate.divergence import Divergence
from draftwire_cli.evaluate.measure import Timing, speed_up, token_seconds
from draftwire_cli.evaluate.records import Record
from draftwire_cli.evaluate.samples import sample_from
from draftwire_cli.evaluate.sides import Sides
from draftwire_cli.evaluate.trial import Trial
from draftwire_cli.evaluate.verdicts import conclude

HOSTILE = '</p><script>alert(1)</script><img src="x">{{ 1 + 1 }}'


def timing(speed, text="a"):
    """Twelve tokens after the first, in four passes whose windows of 4 had 4, 2, 2 and 0 accepted."""
    windows = [
        GenerateResponse(text=text, drafted_tokens=4, accepted_tokens=n) for n in (4, 2, 2, 0)
    ]
    finish = GenerationFinish(target_passes=5, drafted_tokens=16, accepted_tokens=8)
    return Timing(5, [[1]], 0, 1, 1 + 12 / speed, 12, [finish], [1 / speed] * 12, windows)


def trial_of(text="a", dtype="float32", **speeds):
    sides = Sides(dict.fromkeys(["plain", *speeds]), target=text, dtype=dtype)
    trial = Trial(sides, [], 0, 13, raw=False)
    for prompt_speeds in zip(*speeds.values(), strict=True):
        timings = {
            name: timing(speed, text)
            for name, speed in zip(sides.clients, (1, *prompt_speeds), strict=True)
        }
        trial.alone.append((sample_from(Record(1, {"prompt": text, "category": text})), timings))
    return trial


@pytest.mark.parametrize(
    ("lookup", "model", "recommended", "verdict"),
    [
        ([1.3] * 4, [2, 2.2, 1.8, 2], "model", "Pays."),
        ([1.09] * 4, [1.19] * 4, "model", "Pays."),
        ([1.3] * 4, [1.3] * 4, "lookup", "Do not use: it adds nothing"),
        ([1.05] * 4, [0.9] * 4, None, "Do not use: it is not clearly faster"),
        ([1] * 4, [9, 9, 0.8, 0.7], None, "Do not use: it is not clearly faster"),
    ],
)
def test_a_model_must_clearly_beat_both_plain_and_the_lookup(lookup, model, recommended, verdict):
    findings = conclude(trial_of(lookup=lookup, model=model), complete=True)
    assert findings.recommended == recommended
    assert findings.sides[2].verdict[: len(verdict)] == verdict
    assert findings.recommendation.startswith("Do not speculate") == (recommended is None)
    assert (findings.passes(["model"], 1.1)) == (recommended == "model")


def test_a_side_that_guessed_nothing_cannot_pay_by_noise_but_passes_a_gate_of_no_harm():
    trial = trial_of(lookup=[1.5])
    trial.alone[0][1]["lookup"].finishes[0].CopyFrom(GenerationFinish(target_passes=13))
    findings = conclude(trial, complete=True)
    assert [findings.passes(["lookup"], gate) for gate in (0.95, 1.2)] == [True, False]


def test_the_figures():
    trial = trial_of(lookup=[2, 2, 2])
    for level, speed in ((4, 1.5), (16, 1.02), (64, 1)):
        trial.at_once[level] = {"plain": [timing(1)], "lookup": [timing(speed)]}
    side = conclude(trial, complete=True).sides[1]
    assert side.speed_up == 2
    assert side.speed_up_interval == (2, 2)
    assert side.tokens_per_pass == 3
    assert side.acceptance == 0.5
    assert side.acceptance_by_position[:5] == [0.75, 0.75, 0.25, 0.25, 0]
    assert side.gain_ends_at == 16
    assert side.token_seconds_median == 0.5
    assert side.categories["a"].speed_up == 2
    assert token_seconds([(0, 1), (3, 3), (5, 1)]) == [1, 1, 1, 2]


def test_each_sources_guesses_are_summed_over_the_prompts():
    trial = trial_of(lookup=[2, 2], model=[3, 3])
    for _, timings in trial.alone:
        timings["lookup"].finishes[0].sources.add(source="lookup", drafted_tokens=16)
        timings["model"].finishes[0].sources.add(source="head", drafted_tokens=9, accepted_tokens=7)
    shown = {table.title: table.rows for table in tables.tables(conclude(trial, complete=True))}
    assert shown["Guesses accepted, by source"] == [
        ["head", "-", "-", "14 of 18"],
        ["lookup", "-", "0 of 32", "-"],
    ]


def test_a_merged_response_is_not_read_as_one_pass():
    trial = trial_of(lookup=[2])
    merged = GenerateResponse(passes=3, drafted_tokens=12, accepted_tokens=9)
    trial.alone[0][1]["lookup"].responses.append(merged)
    side = conclude(trial, complete=True).sides[1]
    assert side.acceptance_by_position[:5] == [0.75, 0.75, 0.25, 0.25, 0]


def test_the_interval_narrows_with_more_prompts_and_one_token_replies_do_not_count():
    def width(repeats):
        low, high = speed_up([(timing(speed), timing(1)) for speed in (1.5, 2, 2.5)] * repeats)[1]
        return high - low

    assert width(16) < width(4) / 1.5
    single = replace(timing(1), last_token=1, later_tokens=0)
    assert speed_up([(single, single)]) is None
    assert speed_up([(single, single), (timing(2), timing(1))]) == (2, None)


@pytest.mark.parametrize(
    ("dtype", "margin", "fault"),
    [("bfloat16", 0.125, False), ("float32", 0.125, True), ("bfloat16", None, True)],
)
def test_rounding_is_told_from_a_fault(dtype, margin, fault):
    trial = trial_of(dtype=dtype, lookup=[2, 2, 2])
    trial.divergences["lookup"] = [Divergence(1, 4, 5, 6, margin)]
    side = conclude(trial, complete=True).sides[1]
    assert side.fault == fault
    assert side.pays == (not fault)
    assert side.equal_replies == 2


@pytest.mark.parametrize(("dtype", "fault"), [("bfloat16", False), ("float32", True)])
def test_a_wide_margin_under_a_filter_is_a_fault_only_in_float32(dtype, fault):
    trial = trial_of(dtype=dtype, lookup=[2, 2, 2])
    trial.divergences["lookup"] = [Divergence(1, 4, 5, 6, 2.0, is_filtered=True)]
    assert conclude(trial, complete=True).sides[1].fault == fault


def test_a_baselines_acceptance_comes_from_its_counters():
    trial = trial_of(baseline=[2])
    trial.baseline_counts.update(drafted=20, accepted=8)
    side = conclude(trial, complete=True).sides[1]
    assert (side.acceptance, side.tokens_per_pass) == (0.4, 3)


def test_prompts_replies_and_names_stay_text_in_a_report_that_fetches_nothing():
    trial = trial_of(HOSTILE, **{"lookup": [2, 2, 2], "<script>": [3, 3, 3]})
    trial.notes.append(HOSTILE)
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(report.render(conclude(trial, complete=True), trial))
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert texts.count(HOSTILE) > 10
    assert "polyline" in tags
