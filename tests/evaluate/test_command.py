"""`draftwire evaluate` on tiny models. Nothing here depends on which side is faster."""

import asyncio
import json
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from click.testing import CliRunner

from draftwire import Client
from draftwire_cli.evaluate import load, load_trial, measure
from draftwire_cli.evaluate.records import Record
from draftwire_cli.evaluate.samples import sample_from
from draftwire_cli.evaluate.sides import of_deployment
from draftwire_cli.evaluate.trial import Trial
from draftwire_cli.main import main
from tests.heads import agreeing
from tests.support.oracle import gumbel
from tests.support.services import serve
from tests.support.tiny import TOKENS

COMMAND = [sys.executable, "-m", "draftwire_cli", "evaluate"]


@pytest.mark.slow
def test_candidates_are_measured_or_refused_and_ctrl_c_keeps_the_results(
    zoo, target, good_draft, tmp_path
):
    misfit = zoo.model(tokens=[*TOKENS[:3], *reversed(TOKENS[3:])], seed=2)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Prompt {n}" for n in range(2000)))
    flags = [
        f"--target-model={target}",
        *(f"--draft-model={model}" for model in (good_draft, misfit, "lookup")),
    ]
    flags += ["--prompts=prompts.txt", "--max-prompts=1500", "--json=out.json", "--max-tokens=20"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *flags], cwd=tmp_path, **pipes) as process:
        assert any(line.startswith("prompt 6 ") for line in process.stderr)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 130, errors
    assert "Traceback" not in errors, errors
    assert len(children) == 3
    assert not (any(child.is_running() for child in children))

    findings = json.loads((tmp_path / "out.json").read_text())
    assert findings["complete"] is False
    assert findings["prompts"] >= 5
    assert [side["name"] for side in findings["sides"]] == ["plain", "lookup", good_draft]
    assert all(side["equal_replies"] == findings["prompts"] for side in findings["sides"])
    assert findings["sides"][2]["added_memory_bytes"] > 0
    for text in (output, (tmp_path / "draftwire-report.html").read_text()):
        for expected in (
            "cut short",
            "1500 of the 2000",
            "their tokenizers differ at 96 of 99 ids",
        ):
            assert expected in text


@pytest.mark.slow
def test_heads_are_compared_beside_a_draft_model_or_refused(zoo, tmp_path):
    target, head = agreeing.build(zoo, tmp_path)
    (tmp_path / "prompts.txt").write_text("One\nTwo")
    flags = [f"--target-model={target}", f"--draft-model={target}", f"--draft-head={head}"]
    flags += ["--draft-head=mtp", "--prompts=prompts.txt", "--json=out.json", "--concurrency=1"]
    result = subprocess.run([*COMMAND, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    findings = json.loads((tmp_path / "out.json").read_text())
    sides = {side["name"]: side for side in findings["sides"]}
    assert list(sides) == ["plain", "lookup", str(target), f"{head} (head)"]
    assert list(findings["refused"]) == ["mtp (head)"]
    assert all(side["equal_replies"] == 2 for side in sides.values())
    assert not any("head" in sides[name]["sources"] for name in list(sides)[:3])


@pytest.fixture(scope="module")
async def deployed(target, good_draft):
    async with serve(
        target, good_draft, http="127.0.0.1:0", token="key", verifier_token="key"
    ) as services:
        yield services.draft


async def test_a_deployment_beside_a_baseline_with_a_gate(deployed, tmp_path):
    (tmp_path / "p.csv").write_text(f"topic,prompt\na,One\nb,{'long' * 200}\nb,Three\na,Four")
    flags = [f"--address={deployed.address}", "--token=key", "--prompts=p.csv", "--json=out.json"]
    flags += [f"--baseline-url=http://{deployed.http_address}/v1", "--baseline-token=key"]
    flags += ["--concurrency=1,3", "--max-tokens=12", "--temperature=0.5", "--min-speedup=50"]
    result = await asyncio.to_thread(
        subprocess.run, [*COMMAND, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1, result.stderr
    assert "no named candidate pays" in result.stderr, result.stderr
    findings = json.loads((tmp_path / "out.json").read_text())
    assert findings["complete"] is True
    assert findings["prompts"] == 3
    assert findings["notes"][-1].startswith("Line 3 was left out: chat.messages")
    for side in findings["sides"]:
        assert side["equal_replies"] == 3
        assert list(side["throughput"]) == ["1", "3"]
        assert list(side["categories"]) == ["a", "b"]
    assert [side["name"] for side in findings["sides"]] == ["plain", "as deployed", "baseline"]


async def test_a_teams_own_rate_goal_and_sampling_over_http(deployed, tmp_path):
    request = {"model": "m", "messages": [{"role": "user", "content": "One"}]}
    log = [request | {"max_tokens": 3, "top_k": 2}, request | {"use_beam_search": True}]
    (tmp_path / "log.json").write_text(json.dumps(log))
    url = f"http://{deployed.http_address}/v1"
    flags = [f"--address={deployed.address}", "--token=key", f"--http-url={url}"]
    flags += [f"--baseline-url={url}", "--baseline-token=key", "--json=out.json"]
    flags += ["--prompts=log.json", "--logged-sampling", "--temperature=1", "--top-p=0.8"]
    flags += ["--concurrency=1", "--max-tokens=4", "--request-rate=100", "--load-seconds=0.1"]
    # No request can meet this goal, so there is no search.
    flags += ["--goal-first-token=0.000001"]
    result = await asyncio.to_thread(
        subprocess.run, [*COMMAND, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "At 100 requests a second" in result.stdout
    assert "It refuses use_beam_search in 1" in result.stdout
    findings = json.loads((tmp_path / "out.json").read_text())
    assert findings["sampling"] == {"top_p": 0.8}
    assert len(findings["sides"]) == 3
    for side in findings["sides"]:
        assert side["equal_replies"] == 2
        assert side["under_load"]["at_rate"]["requests"] == 20
        assert side["under_load"]["at_rate"]["meets_goal"] is False
        assert side["under_load"]["requests_per_second_within_goal"] == 0


async def test_each_request_has_its_own_sampling_and_a_search_ends(pair, monkeypatch):
    generate = measure.generate
    sent = []

    def observed(client, prompt, **options):
        sent.append((options["top_k"], options["top_p"], options["max_tokens"]))
        return generate(client, prompt, **options)

    monkeypatch.setattr(measure, "generate", observed)
    monkeypatch.setattr(load_trial, "MAX_SEARCH_RUNS", 2)
    monkeypatch.setattr(load, "MAX_SEARCH_RUNS", 2)
    sample = replace(sample_from(Record(1, "Hello")), options={"top_k": 3, "max_tokens": 2})
    with Client(pair.draft.address) as client:
        trial = Trial(of_deployment(client, ""), [sample], 1, 8, False, {"top_k": 9, "top_p": 0.5})
        under_load = load_trial.LoadTrial(trial, load.LoadPlan(None, load.Goal(3600), 0.01))
        await asyncio.to_thread(trial.run, [], lambda step: None)
        await asyncio.to_thread(under_load.run, lambda step: None)
    assert set(sent[-80:]) == {(3, 0.5, 2)}
    assert under_load.figures("plain").may_take_more


@pytest.mark.parametrize("temperature", [0, 0.7])
async def test_a_planted_difference_is_located_with_its_margin(
    pair, oracle, monkeypatch, temperature
):
    generate = measure.generate
    planted = {}

    def bent(client, prompt, **options):
        timing = generate(client, prompt, **options)
        if options["max_draft_tokens"] is None and "cache_salt" in options:
            output = timing.outputs[0]
            prompt_ids = list(timing.responses[0].start.prompt_token_ids)
            logits = oracle.logits(prompt_ids + output[:3])[-1]
            other = next(int(token_id) for token_id in logits.argsort() if token_id != output[3])
            noise = [gumbel(0, 0, len(prompt_ids) + 3, token_id) for token_id in (output[3], other)]
            planted["margin"] = float(logits[output[3]] - logits[other]) + temperature * (
                noise[0] - noise[1]
            )
            output[3] = other
        return timing

    monkeypatch.setattr(measure, "generate", bent)
    with Client(pair.draft.address) as client:
        trial = Trial(
            of_deployment(client, ""), [sample_from(Record(7, "Hello"))], temperature, 8, raw=False
        )
        await asyncio.to_thread(trial.run, [], lambda step: None)
    ((found,),) = trial.divergences.values()
    assert found.line == 7
    assert found.position == 3
    assert found.margin == pytest.approx(planted["margin"], abs=1e-3)


async def test_a_target_with_no_chat_template_continues_each_prompt_as_text(zoo):
    async with serve(zoo.model(template=None)) as services:
        with Client(services.draft.address) as client:
            trial = Trial(
                of_deployment(client, ""), [sample_from(Record(1, "Hello"))], 0, 4, raw=False
            )
            await asyncio.to_thread(trial.run, [], lambda step: None)
    assert trial.raw
    assert len(trial.alone) == 1


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "give --target-model, or the --address"),
        (["--address=127.0.0.1:1", "--cache-size=1GiB"], "--cache-size does not apply"),
        (["--target-model=m", "--baseline-model=m"], "--baseline-model does not apply"),
        (["--target-model=m", "--json=absent/out.json"], "cannot be written"),
        (["--target-model=m", "--prompts=bad.jsonl", "--json=bad.jsonl"], "named twice"),
        (["--target-model=m", "--prompts=bad.jsonl"], "bad.jsonl: line 2: it is not JSON"),
        (["--target-model=m", "--baseline-url=ftp://a"], "must be an http"),
        (["--address=127.0.0.1:1", "--draft-head=mtp"], "--draft-head does not apply"),
        (["--target-model=m", "--load-seconds=5"], "--load-seconds does not apply"),
        (["--target-model=m", "--logged-sampling"], "--logged-sampling does not apply"),
        (["--target-model=m", "--request-rate=nan"], "is not above 0"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "bad.jsonl").write_text('"a"\n{')
    result = CliRunner().invoke(main, ["evaluate", *flags])
    assert result.exit_code != 0, result.output
    assert complaint in result.output, result.output
