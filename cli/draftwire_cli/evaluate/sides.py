"""The sides of a trial: plain decoding, each candidate, and another server."""

from __future__ import annotations

from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire_cli.evaluate.baseline import Baseline, Server
from draftwire_cli.evaluate.http import http_client

PLAIN = "plain"
LOOKUP = "lookup"
DEPLOYED = "as deployed"
BASELINE = "baseline"

# Our HTTP API answers a request that names no model.
ANY_MODEL = ""
_SCRAPE_SECONDS = 30
_MEMORY_METRICS = ("process_resident_memory_bytes", "draftwire_device_memory")


@dataclass
class Sides:
    """The things that a trial compares, by name."""

    # PLAIN comes first, and then the candidates.
    clients: dict[str, Client] = field(default_factory=dict)
    baseline: Baseline | None = None
    # Beside a baseline, the HTTP API of each of `clients`.
    over_http: dict[str, Baseline] = field(default_factory=dict)
    # The candidates that cannot draft for the target, and why.
    refused: dict[str, str] = field(default_factory=dict)
    metrics_addresses: dict[str, str] = field(default_factory=dict)
    target: str = ""
    # These two are empty for a deployment, which does not report them.
    runtime: str = ""
    dtype: str = ""

    def added_bytes(self) -> dict[str, float]:
        """Returns each draft service's host and GPU memory beyond that of a service with no model."""
        sizes = {}
        for name, address in self.metrics_addresses.items():
            metrics = scrape(address)
            sizes[name] = sum(metrics.get(metric, 0) for metric in _MEMORY_METRICS)
        return {name: max(0, size - sizes[LOOKUP]) for name, size in sizes.items()}


def head_side(head: str) -> str:
    """Returns the name of a head's side, which cannot be taken for a draft model's."""
    return f"{head.rstrip('/')} (head)"


def scrape(address: str) -> dict[str, float]:
    """Returns a service's metrics: each series as `name{value,...}`, and their sum as `name`."""
    response = http_client().get(f"http://{address}/metrics", timeout=_SCRAPE_SECONDS)
    values: dict[str, float] = {}
    for family in text_string_to_metric_families(response.text):
        for sample in family.samples:
            values[sample.name] = values.get(sample.name, 0) + sample.value
            if sample.labels:
                values[f"{sample.name}{{{','.join(sample.labels.values())}}}"] = sample.value
    return values


def of_deployment(client: Client, address: str, http: Server | None = None) -> Sides:
    """Returns the sides of a running deployment: without speculation, and as it is configured."""
    sides = Sides({PLAIN: client, DEPLOYED: client}, target=f"the deployment at {address}")
    if http:
        sides.over_http = dict.fromkeys(sides.clients, Baseline(http, ANY_MODEL))
    return sides
