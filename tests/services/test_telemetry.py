"""Traces, metrics and logs, in one process."""

import asyncio
import json
import logging
import urllib.request
from collections import Counter

import pytest
from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire_cli.pair import free_address
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.transcript import Transcript
from draftwire_engine.errors import StartupError
from draftwire_serving.telemetry import Telemetry, export
from draftwire_serving.telemetry.logs import JsonFormatter
from tests.support.cluster import failure_of
from tests.support.passes import fail_passes, passes_held
from tests.support.services import eventually, serve
from tests.support.tiny import PROMPT

GENERATE, VERIFY = "draftwire.v1.GenerationService/Generate", "draftwire.v1.VerifierService/Verify"
OPTIONS = {"seed": 1, "ignore_eos": True, "max_draft_tokens": 3}
TEMPLATE = (
    "{% if messages[1] %}{{ raise_exception(messages[1].content) }}{% endif %}"
    "{{ messages[0].content }}"
)


class Recorder(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        provider = TracerProvider()
        provider.add_span_processor(self)
        self.tracer, self.started = provider.get_tracer("test"), 0

    def on_start(self, span, parent_context=None):
        self.started += 1

    async def take(self):
        await eventually(lambda: len(self.span_exporter.get_finished_spans()) == self.started)
        spans, self.started = self.span_exporter.get_finished_spans(), 0
        self.span_exporter.clear()
        return spans


@pytest.fixture(scope="module")
def recorder():
    return Recorder()


@pytest.fixture(scope="module")
async def services(zoo, good_draft, recorder):
    async with serve(
        zoo.model(template=TEMPLATE), good_draft, Telemetry(recorder.tracer), http="127.0.0.1:0"
    ) as running:
        yield running


@pytest.fixture
def traced(services, recorder, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer", lambda *_: recorder.tracer)
    return services


@pytest.fixture
def log_lines(caplog):
    caplog.set_level(logging.DEBUG, "draftwire")
    caplog.set_level(logging.DEBUG, "draftwire_serving")
    caplog.handler.setFormatter(JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def lineages(spans):
    by_id = {span.context.span_id: span for span in spans}

    def lineage(span):
        return (*(lineage(by_id[span.parent.span_id]) if span.parent else ()), span.name)

    return Counter(map(lineage, spans))


def total(spans, name, attribute):
    return sum(span.attributes[f"draftwire.{attribute}"] for span in spans if span.name == name)


async def test_concurrent_requests_give_separate_trees_whose_rounds_add_up(traced, recorder):
    replies = await asyncio.gather(
        *(traced.client.generate(PROMPT, max_tokens=count, **OPTIONS) for count in (20, 400))
    )
    spans = await recorder.take()
    for reply in replies:
        (trace_id,) = {
            span.context.trace_id
            for span in spans
            if span.attributes.get("draftwire.request_id") == reply.start.request_id
        }
        in_trace = [span for span in spans if span.context.trace_id == trace_id]
        finish = reply.finish
        draft, verifier = (GENERATE, GENERATE), (GENERATE, GENERATE, VERIFY, VERIFY)
        assert set(lineages(in_trace)) == {
            *(verifier[:length] for length in (1, 2, 3, 4)),
            *((*draft, name) for name in ("tokenize", "draft")),
            *((*verifier, name) for name in ("queue", "prefill", "verify")),
        }
        assert lineages(in_trace)[(*verifier, "verify")] <= 36
        assert total(in_trace, "verify", "rounds") == finish.target_passes - 1
        assert total(in_trace, "verify", "proposed") == finish.drafted_tokens
        assert total(in_trace, "verify", "accepted") == finish.accepted_tokens > 0
        assert total(in_trace, "draft", "accepted") == finish.accepted_tokens
        (served,) = (span for span in in_trace if "gen_ai.operation.name" in span.attributes)
        assert served.attributes["gen_ai.usage.output_tokens"] == finish.output_tokens
        assert {span.attributes.get("rpc.status_code", "OK") for span in in_trace} == {"OK"}


async def test_a_stream_closed_from_another_task_ends_each_span_once(traced, recorder, log_lines):
    with passes_held(traced.verifier, after=3):
        responses = traced.client.stream(PROMPT, **OPTIONS)
        for _ in range(3):
            await asyncio.create_task(anext(responses))
        await asyncio.create_task(responses.aclose())
        spans = await recorder.take()
    assert [s.attributes["rpc.status_code"] for s in spans if "/" in s.name] == ["CANCELLED"] * 4
    assert all(span.status.is_ok for span in spans)
    assert {line["level"] for line in log_lines()} == {"INFO"}


async def test_logs_carry_the_ids_and_nothing_holds_a_prompt(
    traced, recorder, log_lines, monkeypatch
):
    secret = "swordfish"
    turn = {"role": "user", "content": secret}
    await traced.client.generate(
        [turn], max_tokens=5, stop_strings=secret, cache_salt=secret, request_id="r-1"
    )
    spans = await recorder.take()
    (trace_id,) = {span.context.trace_id for span in spans}
    assert [(line["request_id"], line["trace_id"]) for line in log_lines()] == [
        ("r-1", f"{trace_id:032x}")
    ] * 2

    assert secret in (await failure_of(traced.client.generate([turn, turn]))).details()
    monkeypatch.setattr(Transcript, "respond", lambda *_: {}[secret])
    assert (await failure_of(traced.client.generate([turn]))).code().name == "INTERNAL"
    spans += await recorder.take()
    assert "Unexpected KeyError" in str(log_lines())
    assert secret not in str(log_lines()) + "".join(span.to_json() for span in spans)


async def test_without_an_exporter_the_callers_trace_still_reaches_both_logs(
    pair, recorder, log_lines
):
    with recorder.tracer.start_as_current_span("caller") as caller:
        await pair.client.generate(PROMPT, max_tokens=1)
    await recorder.take()
    await eventually(lambda: len(log_lines()) == 2)
    assert {line["trace_id"] for line in log_lines()} == {f"{caller.context.trace_id:032x}"}


@pytest.mark.drafting_fails
async def test_metrics_agree_with_the_replies(cluster, good_draft):
    verifier = await cluster.verifier(
        pass_seconds=0, metrics_listen=free_address(), cache_size=8 * 8192
    )
    draft = await cluster.draft(verifier, model=good_draft, metrics=True)
    client = await cluster.client(draft)
    replies = await asyncio.gather(
        *(client.generate(PROMPT * 2, max_tokens=90, **OPTIONS) for _ in "ab")
    )
    replies.append(
        await client.generate(PROMPT * 2, max_tokens=5, ignore_eos=True, max_draft_tokens=0)
    )
    fail_passes(draft.drafter.model.runner)
    replies.append(await client.generate(PROMPT, max_tokens=5, **OPTIONS))
    await failure_of(client.generate(PROMPT, top_p=2))

    def summed(field):
        return sum(getattr(reply.finish, field) for reply in replies)

    metrics = await verifier.metrics() | await draft.metrics()
    expected = {
        "draftwire_spec_draft_tokens_total": summed("drafted_tokens"),
        "draftwire_window_size_sum": summed("drafted_tokens"),
        "draftwire_spec_accepted_tokens_total": summed("accepted_tokens"),
        "draftwire_spec_accepted_tokens_per_position_total": summed("accepted_tokens"),
        "draftwire_spec_accepted_tokens_per_position_total{3}": 0,
        "draftwire_rounds_total": summed("target_passes") - 4,
        "draftwire_rounds_total{plain}": 4,
        "draftwire_prefix_cache_queries_total": summed("prompt_tokens"),
        "draftwire_prefix_cache_hits_total": summed("cached_tokens"),
        "draftwire_tokens_total{output}": 190,
        "draftwire_fallbacks_total{draft_error}": 1,
        "draftwire_kv_cache_usage": 0,
        "gen_ai_server_time_to_first_token_seconds_count": 4,
        "gen_ai_server_time_per_output_token_seconds_count": 4,
        "gen_ai_server_request_duration_seconds_count": 5,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert (
        min(metrics["draftwire_preemptions_total"], metrics["draftwire_rounds_total{unaided}"]) > 0
    )


async def test_an_http_call_joins_its_callers_trace(traced, recorder):
    with recorder.tracer.start_as_current_span("caller"):
        headers = {}
        propagate.inject(headers)
        body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
        request = urllib.request.Request(
            f"http://{traced.draft.http_address}/v1/completions", body, headers
        )
        (await asyncio.to_thread(urllib.request.urlopen, request)).close()
    assert ("caller", "POST /v1/completions", VERIFY, VERIFY, "prefill") in lineages(
        await recorder.take()
    )


async def test_each_choice_has_a_span_and_the_calls_span_has_the_totals(traced, recorder):
    body = json.dumps({"prompt": PROMPT, "max_tokens": 2, "ignore_eos": True, "n": 4}).encode()
    request = urllib.request.Request(f"http://{traced.draft.http_address}/v1/completions", body)
    (await asyncio.to_thread(urllib.request.urlopen, request)).close()
    spans = await recorder.take()
    assert lineages(spans)["POST /v1/completions", "choice", VERIFY, VERIFY] == 4
    (call,) = [span for span in spans if span.name == "POST /v1/completions"]
    expected = {
        "url.path": "/v1/completions",
        "url.scheme": "http",
        "gen_ai.request.choice.count": 4,
        "gen_ai.response.finish_reasons": ("length",) * 4,
        "gen_ai.usage.input_tokens": len(PROMPT),
        "gen_ai.usage.output_tokens": 8,
    }
    assert {name: call.attributes.get(name) for name in expected} == expected


async def test_a_failed_http_call_has_an_error_type(traced, recorder, monkeypatch):
    monkeypatch.setattr(RequestProcessor, "prepare", lambda *_: 1 / 0)
    request = urllib.request.Request(
        f"http://{traced.draft.http_address}/v1/completions", b'{"prompt": "a"}'
    )
    with pytest.raises(urllib.error.HTTPError, match="500") as caught:
        await asyncio.to_thread(urllib.request.urlopen, request)
    caught.value.close()
    (call,) = await recorder.take()
    assert call.attributes["error.type"] == "INTERNAL"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OTEL_TRACES_EXPORTER", "nonesuch"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")],
)
def test_an_exporter_that_cannot_be_had_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=value), export.exporting("test", None):
        pass
