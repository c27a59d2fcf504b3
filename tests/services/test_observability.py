"""What an operator sees: `/metrics` on the HTTP port, each request's line, and the status line."""

import asyncio
import json
import logging
import urllib.request
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftwire_draft.generation.stopwatch import Phase
from draftwire_serving.telemetry.logs import JsonFormatter, TextFormatter
from tests.support.cluster import disturbed
from tests.support.passes import passes_held
from tests.support.services import ANY_PORT, eventually
from tests.support.tiny import PROMPT

GREEDY = {"temperature": 0, "ignore_eos": True}
HTTP = {"http": ANY_PORT, "served_model_name": "tiny,alias"}
LONG_PROMPT = [3 + index % 83 for index in range(40)]


def read_samples(draft):
    with urllib.request.urlopen(f"http://{draft.http_address}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]


async def summed(*drafts):
    """What Prometheus's `sum` would give, by name and by any label but the model's."""
    totals = Counter()
    for draft in drafts:
        for name, labels, value, *_ in await asyncio.to_thread(read_samples, draft):
            assert labels.pop("model_name") == "tiny"
            totals[" ".join([name.removeprefix("vllm:"), *labels.values()])] += value
    return totals


def lines_with(caplog, field):
    return [record for record in caplog.records if field in getattr(record, "fields", {})]


async def request_lines(caplog, count):
    await eventually(lambda: len(lines_with(caplog, "queue_s")) >= count)
    return lines_with(caplog, "queue_s")


@pytest.fixture(autouse=True)
def all_lines(caplog):
    caplog.set_level(logging.INFO)


async def test_two_draft_services_that_share_a_verifier_count_everything_once(cluster, target):
    verifier = await cluster.verifier(pass_seconds=0, max_running=2)
    drafts = [await cluster.draft(verifier, model=model, **HTTP) for model in (target, None)]
    clients = [await cluster.client(draft) for draft in drafts]
    idle = await summed(drafts[0])
    blocks = verifier.engine.runner.cache.block_count
    assert idle[f"cache_config_info 16 {blocks}"] == 1
    assert "spec_decode_num_accepted_tokens_total" in idle
    assert not [name for name in idle if "_created" in name]

    first = await clients[0].generate(LONG_PROMPT, max_tokens=30, max_draft_tokens=3, **GREEDY)
    assert first.finish.accepted_tokens
    with passes_held(verifier, after=60):
        jobs = [
            asyncio.create_task(
                client.generate(LONG_PROMPT, max_tokens=300, model="alias", **GREEDY)
            )
            for client in (*clients, clients[1])
        ]
        async with asyncio.timeout(30):
            while True:
                load = await summed(*drafts)
                counts = (load["num_requests_running"], load["num_requests_waiting"])
                if counts == (2, 1) and load["kv_cache_usage_perc"] > 0:
                    break
                await asyncio.sleep(0.05)
    finishes = [first.finish, *(reply.finish for reply in await asyncio.gather(*jobs))]

    totals = await summed(*drafts)
    accepted = sum(finish.accepted_tokens for finish in finishes)
    expected = {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "request_success_total length": 4,
        "prompt_tokens_total": 160,
        "generation_tokens_total": 930,
        "prefix_cache_queries_total": 160,
        "prefix_cache_hits_total": 96,
        "spec_decode_num_accepted_tokens_total": accepted,
        "spec_decode_num_draft_tokens_total": sum(finish.drafted_tokens for finish in finishes),
        "request_prompt_tokens_sum": 160,
        "request_generation_tokens_sum": 930,
        "num_preemptions_total": 0,
    }
    for name in (
        "time_to_first_token",
        "e2e_request_latency",
        "request_queue_time",
        "request_prefill_time",
        "request_decode_time",
        "request_time_per_output_token",
    ):
        expected[f"{name}_seconds_count"] = 4
    assert {name: dict(totals).get(name) for name in expected} == expected
    by_position = [totals[f"spec_decode_num_accepted_tokens_per_pos_total {n}"] for n in range(16)]
    assert by_position == sorted(by_position, reverse=True)
    assert 0 < by_position[0] <= totals["spec_decode_num_drafts_total"]
    assert sum(by_position) <= accepted
    assert totals["inter_token_latency_seconds_count"] > 0


async def test_a_requests_line_names_its_verifiers_and_accounts_for_its_time(cluster, caplog):
    verifiers = [await cluster.verifier() for _ in range(2)]
    client = await cluster.client(await cluster.draft(*verifiers, **HTTP))

    async def strike():
        verifiers.sort(key=lambda verifier: not verifier.busy)
        verifiers[0].network.close()

    responses = client.stream(PROMPT, max_tokens=60, request_id="slow-one", **GREEDY)
    reply = await disturbed(responses, strike)
    (record,) = await request_lines(caplog, 1)
    line = json.loads(JsonFormatter().format(record))
    assert line["verifier"] == ",".join(verifier.network.address for verifier in verifiers)
    assert (line["status"], line["finish"], line["failovers"]) == ("OK", "length", 1)
    assert (line["output_tokens"], line["passes"]) == (60, reply.finish.target_passes)
    assert sum(line[f"{phase}_s"] for phase in Phase) <= line["total_s"] + 0.005
    assert min(line["prefill_s"], line["decode_s"], line["failover_s"]) > 0
    assert line["preempted_s"] == 0
    text = TextFormatter().format(record)
    assert f" failover_s={line['failover_s']} " in text
    assert f" verifier={line['verifier']} " in text


async def test_preemption_and_a_request_that_gave_up_in_the_queue_are_explained(cluster, caplog):
    block_bytes = (await cluster.verifier()).engine.runner.model.cache_spec.block_bytes
    verifier = await cluster.verifier(cache_size=6 * block_bytes, max_running=2)
    draft = await cluster.draft(verifier, **HTTP)
    client = await cluster.client(draft)
    with passes_held(verifier, after=3):
        jobs = [
            asyncio.create_task(
                client.generate([first], max_tokens=80, max_draft_tokens=0, **GREEDY)
            )
            for first in (5, 6, 7)
        ]
        await eventually(lambda: sum(verifier.dispatcher.load()[:2]) == 3)
        queued = next(g for g in reversed(verifier.dispatcher._generations.values()))
        jobs.pop(queued.token_ids[0] - 5).cancel()
        (abandoned,) = await request_lines(caplog, 1)
    await asyncio.gather(*jobs)
    assert (abandoned.fields["finish"], abandoned.fields["prefill_s"]) == ("abort", 0)
    assert "first_token_s" not in abandoned.fields

    _, older, younger = (record.fields for record in await request_lines(caplog, 3))
    assert (older["preemptions"], older["preempted_s"]) == (0, 0)
    assert min(younger["preemptions"], younger["preempted_s"]) > 0
    totals = await summed(draft)
    assert totals["num_preemptions_total"] == younger["preemptions"]
    assert (totals["request_success_total abort"], totals["num_requests_waiting"]) == (1, 0)


def status_lines(caplog, verifier_id):
    """Returns one verifier's lines. Those that other tests share log their status too."""
    lines = (record.fields for record in lines_with(caplog, "running"))
    return [line for line in lines if line["verifier_id"] == verifier_id]


async def test_the_status_line_sums_its_interval_and_stops_when_idle(cluster, caplog):
    verifier = await cluster.verifier(pass_seconds=0, status_interval=0)
    client = await cluster.client(await cluster.draft(verifier))
    status = verifier.dispatcher.metrics.status
    status.log(2, "id")
    finishes = [
        (await client.generate(LONG_PROMPT, max_tokens=20, **GREEDY)).finish for _ in range(2)
    ]
    for _ in range(3):
        status.log(2, "id")
    busy, idle = status_lines(caplog, "id")
    assert (busy["output_tokens_per_s"], busy["prefill_tokens_per_s"]) == (20, 24)
    assert busy["prefix_hit_rate"] == 0.4
    assert busy["tokens_per_pass"] == round(40 / sum(f.target_passes for f in finishes), 3)
    assert (idle["output_tokens_per_s"], idle["running"], idle["queued"]) == (0, 0, 0)


async def test_the_status_line_counts_a_long_prompt_as_it_is_computed(cluster, caplog):
    verifier = await cluster.verifier(status_interval=0, max_running=1, max_batch_rows=16)
    client = await cluster.client(await cluster.draft(verifier))
    status = verifier.dispatcher.metrics.status
    prompt = LONG_PROMPT * 4
    with passes_held(verifier, after=1):
        reply = asyncio.create_task(client.generate(prompt, max_tokens=3, **GREEDY))
        await eventually(lambda: status.activity.prefill_tokens)
        status.log(1, "id")
    await reply
    status.log(1, "id")
    during, after = status_lines(caplog, "id")
    assert during["output_tokens_per_s"] == 0 < during["prefill_tokens_per_s"]
    assert during["prefill_tokens_per_s"] + after["prefill_tokens_per_s"] == len(prompt)


async def test_the_status_line_comes_by_itself_with_the_id_that_requests_name(cluster, caplog):
    verifier = await cluster.verifier(status_interval=0.05)
    client = await cluster.client(await cluster.draft(verifier))
    await client.generate(PROMPT, max_tokens=2)
    (request,) = await request_lines(caplog, 1)
    await eventually(
        lambda: any(
            line["output_tokens_per_s"] > 0
            for line in status_lines(caplog, request.fields["verifier_id"])
        )
    )


def test_a_fields_text_cannot_pass_for_another_field_or_line():
    record = logging.makeLogRecord({"msg": "m", "fields": {"model": "a b=1\nc", "n": 1e-05}})
    assert TextFormatter().format(record).endswith(r'm model="a b=1\nc" n=1e-05')
