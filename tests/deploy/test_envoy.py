"""Client, Envoy, draft service, Envoy, two verifiers: real processes and the shipped configuration."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import yaml

from draftwire import Client, Reply, build_request, transport
from draftwire_cli.evaluate.sides import scrape
from draftwire_cli.pair import Service, free_address
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from tests.support.cluster import essence
from tests.support.programs import ROOT, program, require_program, wait_for
from tests.support.services import draft_config, verifier_config

PASS_SECONDS = 0.05
OPTIONS = {"ignore_eos": True, "repetition_penalty": 1.2, "presence_penalty": 0.3}


def socket_address(address):
    host, port = address.split(":")
    return {"socket_address": {"address": host, "port_value": int(port)}}


def with_addresses(listeners, clusters):
    """Nothing else in the file changes."""
    config = yaml.safe_load((ROOT / "deploy/envoy.yaml").read_text())
    resources = config["static_resources"]
    for listener, address in zip(resources["listeners"], listeners, strict=True):
        listener["address"] = socket_address(address)
    for cluster, members in zip(resources["clusters"], clusters, strict=True):
        endpoints = [{"endpoint": {"address": socket_address(member)}} for member in members]
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"] = endpoints
    return yaml.safe_dump(config)


class Mesh:
    def __init__(self, stack, target, draft):
        self._stack = stack
        front, back = free_address(), free_address()
        addresses = [{"listen": free_address(), "metrics_listen": free_address()} for _ in "ab"]
        self.verifiers = [
            self.start(verifier_config(target, grace_period=0.5, **ports)) for ports in addresses
        ]
        config = draft_config(draft, listen=free_address(), verifier_address=back)
        self.draft = stack.enter_context(Service(config, "warning"))
        envoy = with_addresses(
            [front, back], [[config.listen], [v.address for v in self.verifiers]]
        )
        flags = ["--disable-hot-restart", "--concurrency", 1, "--log-level", "error"]
        stack.enter_context(program("envoy", "--config-yaml", envoy, *flags))
        self.client = stack.enter_context(Client(front, resume_timeout=0))
        self.draft.wait_ready(*self.verifiers)
        with transport.channel(front) as channel:
            wait_for(lambda: health_of(channel, GENERATION_SERVICE))

    def start(self, config):
        launcher = [sys.executable, "-P", str(ROOT / "tests/support/slowed.py"), str(PASS_SECONDS)]
        return self._stack.enter_context(Service(config, "warning", launcher=launcher))

    def counts(self, metric):
        return [
            scrape(verifier.config.metrics_listen).get(metric, 0) for verifier in self.verifiers
        ]

    def wait_until_both_get_work(self):
        """The draft service has only Envoy's address."""
        for index, verifier in enumerate(self.verifiers):
            if verifier.process.poll() is not None:
                self.verifiers[index] = self.start(verifier.config)
            self.verifiers[index].wait_ready()

        def both_have_worked():
            self.client.generate(str(time.monotonic()), max_tokens=1)
            return all(self.counts("draftwire_prefix_cache_queries_total"))

        wait_for(both_have_worked)


@pytest.fixture(scope="module")
def mesh(target, good_draft):
    require_program("envoy")
    with ExitStack() as stack:
        yield Mesh(stack, target, good_draft)


@pytest.mark.slow
def test_a_20_second_stream_survives_while_conversations_find_their_prefixes(mesh):
    mesh.wait_until_both_get_work()
    tokens = round(21 / PASS_SECONDS)  # so it cannot take less
    with ThreadPoolExecutor() as pool:
        long = pool.submit(
            mesh.client.generate, "a", max_tokens=tokens, max_draft_tokens=0, **OPTIONS
        )
        assert (len(long.result().token_ids), long.result().finish.failovers) == (tokens, 0)
    for topic in range(8):
        chat = [{"role": "user", "content": f"{topic} is what this conversation is about"}]
        mesh.client.generate(chat, max_tokens=1)
        chat += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
        assert mesh.client.generate(chat, max_tokens=1).finish.cached_tokens >= 48


@pytest.mark.slow
def test_envoy_still_bounds_the_load_when_every_generation_has_one_affinity_key(mesh):
    mesh.wait_until_both_get_work()
    with ExitStack() as stack:
        for _ in range(16):
            stream = mesh.client.stream("one prompt", max_draft_tokens=0, **OPTIONS)
            next(stack.enter_context(closing(stream)))
        wait_for(lambda: sum(mesh.counts("draftwire_requests_running")) == 16)
        assert min(mesh.counts("draftwire_requests_running")) >= 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
@pytest.mark.slow
def test_losing_a_verifier_mid_stream_changes_no_reply(mesh, number):
    mesh.wait_until_both_get_work()
    requests = [
        build_request(f"prompt {n}", seed=n, max_tokens=110, max_draft_tokens=n % 3, **OPTIONS)
        for n in range(12)
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        for request, reply in zip(
            requests, list(pool.map(mesh.client.generate, requests)), strict=True
        ):
            request.stopping.stop_strings.append(reply.text[-9:-4])
        truths = list(pool.map(mesh.client.generate, requests))
        streams = [mesh.client.stream(request) for request in requests]
        heads = list(pool.map(lambda stream: [next(stream) for _ in range(5)], streams))
        assert all(mesh.counts("draftwire_requests_running"))
        mesh.verifiers[0].process.send_signal(number)
        replies = [
            Reply.join([*head, *stream]) for head, stream in zip(heads, streams, strict=True)
        ]
    assert list(map(essence, replies)) == list(map(essence, truths))
    assert all(reply.finish.stop_string for reply in replies)
    assert {reply.finish.failovers for reply in replies} == {0, 1}
    assert mesh.verifiers[0].process.wait(30) == (0 if number == signal.SIGTERM else -number)
