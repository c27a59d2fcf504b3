"""`draftwire serve` as Jaeger, Prometheus, grpcurl and a JavaScript client see it."""

import json
import math
import os
import re
import shutil
import sys
import urllib.parse
import urllib.request
from contextlib import ExitStack
from subprocess import DEVNULL, Popen
from types import SimpleNamespace

import pytest
import yaml

from benchmarks.otlp import OtlpReceiver
from draftwire import Client, Credentials, transport
from draftwire_cli.pair import free_address
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from tests.support.programs import ROOT, node_project, output_of, program, wait_for
from tests.support.tiny import PROMPT, text_of

TOKEN = "a-secret-token"
COMMAND = [sys.executable, "-m", "draftwire_cli"]
JAEGER_PORTS = (
    *("admin.http.host-port", "collector.grpc-server.host-port", "collector.http-server.host-port"),
    *("collector.zipkin.host-port", "http-server.host-port"),
    *("query.grpc-server.host-port", "query.http-server.host-port"),
    *(
        f"processor.{name}.server-host-port"
        for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    ),
)


def fetch(address, path, **query):
    with urllib.request.urlopen(
        f"http://{address}{path}?{urllib.parse.urlencode(query)}"
    ) as response:
        return json.load(response)["data"]


@pytest.fixture(scope="module")
def served(target, good_draft, tmp_path_factory):
    jaeger = {flag: free_address() for flag in JAEGER_PORTS}
    address, metrics = free_address(), [free_address(), free_address()]
    log = tmp_path_factory.mktemp("serve") / "log"
    with ExitStack() as stack:
        flags = [f"--{flag}={value}" for flag, value in jaeger.items()]
        stack.enter_context(
            program("jaeger-all-in-one", *flags, env={"JAEGER_DISABLED": "true"}, stderr=DEVNULL)
        )
        receiver = stack.enter_context(OtlpReceiver())
        environment = os.environ | {
            "DRAFTWIRE_TOKEN": TOKEN,
            "OTEL_TRACES_EXPORTER": "otlp,zipkin_json",  # this Jaeger is older than OTLP
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://{jaeger['collector.zipkin.host-port']}/api/v2/spans",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        }
        flags = [f"--target-model={target}", f"--draft-model={good_draft}", f"--listen={address}"]
        flags += [f"--metrics-listen={metrics[0]}", f"--verifier-metrics-listen={metrics[1]}"]
        flags += ["--threads=1", "--draft-threads=1", "--log-format=json"]
        process = stack.enter_context(
            Popen(
                [*COMMAND, "serve", *flags],
                env=environment,
                stderr=stack.enter_context(log.open("w")),
            )
        )
        stack.callback(process.terminate)
        with transport.channel(address) as channel:
            wait_for(lambda: health_of(channel, GENERATION_SERVICE), 120)
        jaeger = jaeger["query.http-server.host-port"]
        yield SimpleNamespace(
            address=address,
            metrics=metrics,
            jaeger=jaeger,
            receiver=receiver,
            environment=environment,
            log=log,
        )


def test_an_otlp_receiver_and_jaeger_hold_the_whole_trace_and_the_logs_name_it(served):
    flags = [f"--address={served.address}", "--request-id=traced", "--max-draft-tokens=2"]
    output_of(
        *COMMAND,
        "generate",
        *flags,
        "--max-tokens=20",
        "--ignore-eos",
        "Hi",
        env=served.environment,
    )
    lines = [json.loads(line) for line in served.log.read_text().splitlines()]
    first, second = (line["trace_id"] for line in lines if line.get("request_id") == "traced")
    assert first == second
    assert TOKEN not in served.log.read_text()

    def received():
        spans = [
            (name, span) for name, span in served.receiver.spans if span.trace_id.hex() == first
        ]
        return sum("/" in span.name for _, span in spans) == 4 and spans

    spans = wait_for(received)
    assert {(service, span.name.rpartition("/")[2]) for service, span in spans} == {
        ("draftwire-client", "Generate"),
        *(("draftwire-draft", name) for name in ("Generate", "tokenize", "draft", "Verify")),
        *(("draftwire-verifier", name) for name in ("Verify", "queue", "prefill", "verify")),
    }
    ids = {span.span_id for _, span in spans}
    assert [span.parent_span_id for _, span in spans if span.parent_span_id not in ids] == [b""]
    wait_for(
        lambda: (
            {span["spanID"] for span in fetch(served.jaeger, f"/api/traces/{first}")[0]["spans"]}
            == {trace_id.hex() for trace_id in ids}
        )
    )
    wait_for(
        lambda: (
            {"gen_ai.server.time_to_first_token", "draftwire.spec.drafts"}
            <= served.receiver.metric_names
        )
    )


def test_prometheus_scrapes_both_services_and_every_query_has_data(served, tmp_path):
    folder = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "config")
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    for job, address in zip(config["scrape_configs"], served.metrics, strict=True):
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [address]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    queries = [
        query["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for query in panel["targets"]
    ]
    # An alert is empty while all is well, so its metrics are asked for by name.
    queries += set(re.findall(r"(?:draftwire|gen_ai)_\w+", (folder / "alerts.yml").read_text()))
    address = free_address()

    def has_data(query):
        results = fetch(address, "/api/v1/query", query=query)["result"]
        return results and all(math.isfinite(float(series["value"][1])) for series in results)

    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with (
        program("prometheus", *flags, f"--web.listen-address={address}", stderr=DEVNULL),
        Client(served.address, Credentials(token=TOKEN)) as client,
    ):

        def all_answered():
            client.generate(PROMPT * 3, max_tokens=10, ignore_eos=True, max_draft_tokens=2)
            queries[:] = [query for query in queries if not has_data(query)]
            print(queries)
            return not queries

        wait_for(all_answered, 40)
        assert [
            series["value"][1] for series in fetch(address, "/api/v1/query", query="up")["result"]
        ] == ["1", "1"]


def test_grpcurl_lists_and_calls_the_api_through_reflection(served, oracle):
    flags = ["-plaintext", "-H", f"authorization: Bearer {TOKEN}"]
    assert GENERATION_SERVICE in output_of("grpcurl", *flags, served.address, "list")
    request = {"text": text_of(PROMPT), "sampling": {"seed": 5}, "stopping": {"max_tokens": 12}}
    printed = output_of(
        "grpcurl",
        *flags,
        "-d",
        json.dumps(request),
        served.address,
        f"{GENERATION_SERVICE}/Generate",
    )
    responses = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert [
        token for response in responses for token in response.get("token_ids", ())
    ] == oracle.generate(PROMPT, 12, seed=5)


def test_a_client_generated_for_javascript_calls_it(served, oracle, tmp_path):
    folder = node_project(tmp_path)
    output_of(
        os.path.join(os.path.dirname(sys.executable), "buf"),
        "generate",
        ROOT / "protos",
        cwd=folder,
    )
    printed = output_of("node", "client.js", served.address, TOKEN, text_of(PROMPT), cwd=folder)
    assert printed == text_of(oracle.generate(PROMPT, 12, seed=5))
