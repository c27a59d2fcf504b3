"""What users could rely on at the baseline commit still works, and the two versions interoperate.

The baseline's code comes from git and runs in child processes, on torch, so nothing is compiled.
"""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client, transport
from draftwire_cli.pair import free_address
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from tests.support.programs import ROOT, output_of, require, require_program, wait_for
from tests.support.tiny import PROMPT, text_of

pytestmark = pytest.mark.slow

BASELINE = "405bbc42946ef6a3211ea480dc51a657748288ff"
SOURCE_FOLDERS = ("cli", "common", "draft_service", "hip_ext", "verifier_service")
SAMPLED = {"temperature": 0.8, "seed": 7, "top_k": 40, "ignore_eos": True}
GREEDY = {"temperature": 0, "ignore_eos": True}
COMPLETION = {"model": "tiny", "max_tokens": 8, "temperature": 0.8, "seed": 7}
ROUTES = {
    "/health": None,
    "/v1/models": None,
    "/v1/models/tiny": None,
    "/v1/completions": COMPLETION | {"prompt": "Hello"},
    "/v1/chat/completions": COMPLETION | {"messages": [{"role": "user", "content": "Hello"}]},
}


@dataclass(frozen=True)
class Version:
    """A source tree of Draftwire."""

    root: Path

    @property
    def environment(self):
        path = os.pathsep.join(str(self.root / folder) for folder in SOURCE_FOLDERS)
        return os.environ | {"PYTHONPATH": path, "DRAFTWIRE_CPU_KERNELS": "torch"}

    def describe(self):
        command = [sys.executable, "-P", Path(__file__).with_name("describe.py")]
        description = json.loads(subprocess.check_output(command, env=self.environment))
        assert Path(description["file"]).is_relative_to(self.root)
        return description

    def variables_in_source(self):
        """The variables that are read directly, and not through a flag."""
        paths = [path for folder in SOURCE_FOLDERS for path in (self.root / folder).rglob("*.py")]
        return {name for path in paths for name in re.findall(r"DRAFTWIRE_\w+", path.read_text())}

    def start(self, stack, *arguments):
        command = [sys.executable, "-P", "-m", "draftwire_cli", *arguments]
        process = stack.enter_context(subprocess.Popen(command, env=self.environment))
        stack.callback(process.kill)
        return process


@dataclass
class MixedPair:
    """The addresses of a draft service of one version, and of its verifier of the other."""

    draft: str = field(default_factory=free_address)
    draft_metrics: str = field(default_factory=free_address)
    http: str = field(default_factory=free_address)
    verifier: str = field(default_factory=free_address)
    verifier_metrics: str = field(default_factory=free_address)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    archive = folder / "source.tar"
    command = [require_program("git"), "archive", f"--output={archive}", BASELINE, *SOURCE_FOLDERS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    require(result.returncode == 0, f"this clone lacks the baseline commit: {result.stderr}")
    output_of("tar", "--extract", f"--file={archive}", cwd=folder)
    return Version(folder)


@pytest.fixture(scope="module")
def new():
    return Version(ROOT)


@pytest.fixture(scope="module")
def pairs(old, new, target, good_draft):
    """The two mixed pairs, by the version of their draft service."""
    pairs = {"old": MixedPair(), "new": MixedPair()}
    with ExitStack() as stack:
        processes = []
        for pair, drafter, verifier in ((pairs["old"], old, new), (pairs["new"], new, old)):
            verifier_flags = [
                f"--target-model={target}",
                f"--listen={pair.verifier}",
                f"--metrics-listen={pair.verifier_metrics}",
                "--device=cpu",
                "--threads=1",
                "--max-wait=20",
            ]
            draft_flags = [
                f"--draft-model={good_draft}",
                f"--verifier-address={pair.verifier}",
                f"--listen={pair.draft}",
                f"--metrics-listen={pair.draft_metrics}",
                f"--http={pair.http}",
                "--served-model-name=tiny",
                "--draft-device=cpu",
                "--draft-threads=1",
            ]
            processes.append(verifier.start(stack, "verifier", *verifier_flags))
            processes.append(drafter.start(stack, "draft", *draft_flags))

        def is_ready(pair):
            assert [process.poll() for process in processes] == [None] * len(processes)
            with transport.channel(pair.draft) as channel:
                return health_of(channel, GENERATION_SERVICE)

        wait_for(lambda: all(map(is_ready, pairs.values())), seconds=240)
        yield pairs


def generate(pair, **options):
    with Client(pair.draft) as client:
        return client.generate(PROMPT, max_tokens=48, max_draft_tokens=4, **options)


def fetch(address, path, body=None):
    """Returns the text of a successful response."""
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(
        f"http://{address}{path}", data, {"content-type": "application/json"}
    )
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=60) as response:
        return response.read().decode()


def metrics_at(address):
    """Returns each metric's name and type, and each of its labels."""
    found = set()
    for family in text_string_to_metric_families(fetch(address, "/metrics")):
        found.add((family.name, family.type))
        found |= {(family.name, label) for sample in family.samples for label in sample.labels}
    return found


def covers(wider, narrower):
    """Whether one [low, high] includes another. None is no bound."""
    low, high = wider
    old_low, old_high = narrower
    covers_low = low is None or (old_low is not None and low <= old_low)
    covers_high = high is None or (old_high is not None and high >= old_high)
    return covers_low and covers_high


def test_every_command_and_flag_keeps_its_variable_default_and_range(old, new):
    commands = new.describe()["commands"]
    baseline = old.describe()["commands"]
    assert len(baseline) == 8
    for command, flags in baseline.items():
        for name, before in flags.items():
            after = commands[command][name]
            assert set(before.pop("choices", ())) <= set(after.pop("choices", ())), (command, name)
            assert covers(after.pop("range"), before.pop("range")), (command, name)
            assert after == before, (command, name)


def test_every_other_variable_is_still_read(old, new):
    assert "DRAFTWIRE_CPU_KERNELS" in old.variables_in_source()
    assert old.variables_in_source() <= new.variables_in_source()


def test_every_export_and_stub_keeps_its_names(old, new):
    baseline = set(old.describe()["names"])
    assert "Client.stream(request_id)" in baseline
    assert baseline - set(new.describe()["names"]) == set()


@pytest.mark.parametrize("options", [SAMPLED, GREEDY], ids=["sampled", "greedy"])
@pytest.mark.parametrize("draft_version", ["old", "new"])
def test_mixed_versions_speculate_and_give_the_targets_text(pairs, oracle, draft_version, options):
    truth = oracle.generate(PROMPT, 48, **options)
    reply = generate(pairs[draft_version], **options)
    assert reply.token_ids == truth
    assert reply.text == text_of(truth)
    assert reply.finish.accepted_tokens > 0
    assert reply.finish.target_passes < len(truth)


@pytest.mark.parametrize("draft_version", ["old", "new"])
def test_mixed_versions_name_a_bad_field(pairs, draft_version):
    with pytest.raises(grpc.RpcError) as caught:
        generate(pairs[draft_version], top_p=3)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.details().startswith("sampling.top_p: ")


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_answers_as_it_did(pairs, path):
    before = json.loads(fetch(pairs["old"].http, path, ROUTES[path]) or "{}")
    after = json.loads(fetch(pairs["new"].http, path, ROUTES[path]) or "{}")
    assert before.keys() <= after.keys()
    # A choice may gain fields, but keeps those that it had.
    for new, old in zip(after.get("choices", ()), before.get("choices", ()), strict=True):
        assert {name: new[name] for name in old} == old


def test_every_metric_keeps_its_type_and_labels(pairs):
    for pair in pairs.values():
        generate(pair, **SAMPLED)
        fetch(pair.http, "/v1/completions", ROUTES["/v1/completions"])
    # A pair is named after its draft service, so the "new" pair has the old verifier.
    for old_address, new_address in (
        (pairs["old"].draft_metrics, pairs["new"].draft_metrics),
        (pairs["new"].verifier_metrics, pairs["old"].verifier_metrics),
    ):
        baseline = metrics_at(old_address)
        assert any(name.startswith("draftwire_") for name, _ in baseline)
        assert baseline - metrics_at(new_address) == set()
