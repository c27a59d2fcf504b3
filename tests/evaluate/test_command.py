"""`draftwire evaluate` on tiny models. Nothing here depends on which side is faster."""

import asyncio
import json
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from draftwire import Client
from draftwire_cli.evaluate import measure
from draftwire_cli.evaluate.records import Record
from draftwire_cli.evaluate.samples import sample_from
from draftwire_cli.evaluate.sides import of_deployment
from draftwire_cli.evaluate.trial import Trial
from draftwire_cli.main import main
from tests.support.oracle import gumbel
from tests.support.services import serve
from tests.support.tiny import TOKENS

COMMAND = [sys.executable, "-m", "draftwire_cli", "evaluate"]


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
    ],
)
def test_bad_input_is_refused_before_any_model_loads(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "bad.jsonl").write_text('"a"\n{')
    result = CliRunner().invoke(main, ["evaluate", *flags])
    assert result.exit_code != 0, result.output
    assert complaint in result.output, result.output
