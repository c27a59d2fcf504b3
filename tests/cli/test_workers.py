"""--workers: several draft processes on one port."""

import json
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from draftwire import Client, Reply, transport
from draftwire_cli.evaluate.sides import scrape
from draftwire_cli.pair import Service, free_address
from draftwire_cli.workers import run_workers, worker_configs
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from tests.support.programs import wait_for
from tests.support.services import draft_config, verifier_config
from tests.support.tiny import PROMPT, text_of

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_the_workers_share_the_limit_on_streams():
    configs = worker_configs(DraftConfig(workers=3, max_streams=10))
    assert [config.max_streams for config in configs] == [4, 3, 3]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"listen": "127.0.0.1:0"}, "--workers needs --listen to be a fixed TCP port"),
        ({"listen": "unix:a"}, "--workers needs --listen to be a fixed TCP port"),
        ({"http": "127.0.0.1:0"}, "--workers needs --http to be a fixed TCP port"),
        ({"max_streams": 1}, "--max-streams must be at least --workers"),
    ],
)
def test_settings_that_workers_cannot_share_are_refused(settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        DraftConfig(workers=2, **settings)


@pytest.fixture(scope="module")
def two_workers(target):
    with Service(verifier_config(target, listen=free_address()), "warning") as verifier:

        @contextmanager
        def start():
            ports = {
                name: free_address()
                for name in ("listen", "http", "health_listen", "metrics_listen")
            }
            config = draft_config(
                None, verifier_address=verifier.address, workers=2, grace_period=60, **ports
            )
            with Service(config, "warning") as draft:
                draft.wait_ready(verifier)
                yield draft

        yield start


@pytest.mark.slow
def test_both_workers_serve_count_and_drain(two_workers, oracle):
    truth = oracle.generate(PROMPT, 4, **GREEDY)
    with two_workers() as draft, ExitStack() as stack:
        config = draft.config
        with pytest.raises(StartupError, match="--listen: cannot listen"):
            run_workers(config)

        # The kernel spreads connections, so all 24 go to one worker once in eight million runs.
        clients = [stack.enter_context(Client(draft.address, resume_timeout=0)) for _ in range(24)]
        assert [c.generate(PROMPT, max_tokens=4, **GREEDY).token_ids for c in clients] == [
            truth
        ] * 24
        body = json.dumps({"prompt": PROMPT, "max_tokens": 4, **GREEDY}).encode()
        with urllib.request.urlopen(f"http://{config.http}/v1/completions", body) as response:
            assert json.load(response)["choices"][0]["text"] == text_of(truth)
        metrics = scrape(config.metrics_listen)
        served = [metrics[f"draftwire_tokens_total{{output,{worker}}}"] for worker in (0, 1)]
        assert min(served) > 0
        assert sum(served) == 25 * 4
        # Each scrape reaches either worker, and gets the sum.
        for _ in range(12):
            shared = scrape(config.http)
            assert shared["vllm:generation_tokens_total"] == 25 * 4
            assert shared["vllm:e2e_request_latency_seconds_count"] == 25
            assert (shared["vllm:num_requests_running"], shared["vllm:cache_config_info"]) == (0, 1)

        streams = [
            client.stream(PROMPT, max_tokens=400, max_draft_tokens=0, **GREEDY)
            for client in clients
        ]
        with ThreadPoolExecutor(len(streams)) as pool:
            starts = list(pool.map(next, streams))
        workers = psutil.Process(draft.process.pid).children()
        draft.process.send_signal(signal.SIGTERM)
        with transport.channel(config.health_listen) as probes:
            wait_for(lambda: not health_of(probes, GENERATION_SERVICE))
        for start, stream in zip(starts, streams, strict=True):
            assert len(Reply.join([start, *stream]).token_ids) == 400
        assert draft.process.wait(60) == 0
        assert [worker.is_running() for worker in workers] == [False, False]


@pytest.mark.slow
def test_the_service_fails_when_a_worker_dies(two_workers):
    with two_workers() as draft:
        victim, other = psutil.Process(draft.process.pid).children()
        victim.kill()
        assert draft.process.wait(60) == 1
        assert not other.is_running()
