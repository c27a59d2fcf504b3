"""Starts or connects to the sides of a trial: plain decoding, each candidate, and another server."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire_cli.evaluate.baseline import Baseline, Server
from draftwire_cli.evaluate.http import http_client
from draftwire_cli.pair import Service, free_address, pair_configs
from draftwire_cli.service_logs import LogEntry
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig, VerifierConfig

PLAIN = "plain"
LOOKUP = "lookup"
DEPLOYED = "as deployed"
BASELINE = "baseline"

# Our HTTP API answers a request that names no model.
_ANY_MODEL = ""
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
        """Returns each candidate's host and GPU memory beyond that of a service with no model."""
        sizes = {}
        for name, address in self.metrics_addresses.items():
            metrics = scrape(address)
            sizes[name] = sum(metrics.get(metric, 0) for metric in _MEMORY_METRICS)
        return {name: max(0, size - sizes[LOOKUP]) for name, size in sizes.items()}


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
        sides.over_http = dict.fromkeys(sides.clients, Baseline(http, _ANY_MODEL))
    return sides


def _unsuitable_drafts(config: VerifierConfig, models: Sequence[str]) -> dict[str, str]:
    """Returns why each unsuitable model cannot draft. It reads no weights, so none are downloaded."""
    from draftwire_draft.drafting.vocabulary import DraftVocabulary
    from draftwire_engine.loading.checkpoint import Checkpoint

    def vocabulary_of(model: str, revision: str | None = None) -> Any:
        checkpoint = Checkpoint.find(model, revision, **config.checkpoint_permissions)
        return checkpoint.tokenizer().get_vocab()

    target = vocabulary_of(config.target_model, config.target_revision)
    reasons = {}
    for model in models:
        try:
            if mismatch := DraftVocabulary(model, vocabulary_of(model)).mismatch_with(target):
                reasons[model] = mismatch
        except StartupError as error:
            reasons[model] = str(error)
    return reasons


class _ServiceLog:
    """Passes a service's log on, and keeps its last error, which says why it did not start."""

    def __init__(self, on_log: Callable[[LogEntry], None]) -> None:
        self._on_log = on_log
        self.last_error: str | None = None

    def __call__(self, line: str) -> None:
        entry = LogEntry.parse(line)
        if entry.level >= logging.ERROR:
            self.last_error = entry.message
        self._on_log(entry)


def start_local(
    values: Mapping[str, Any],
    models: Sequence[str],
    stack: ExitStack,
    on_log: Callable[[LogEntry], None],
) -> Sides:
    """Starts one verifier, a draft service for each model, and one for the lookup alone."""
    values = {**values, "grace_period": 0, "draft_model": next(iter(models), None)}
    verifier_config, with_model = pair_configs(values)
    sides = Sides(
        refused=_unsuitable_drafts(verifier_config, models), target=values["target_model"]
    )
    verifier = Service(verifier_config, log_format="json", on_log=_ServiceLog(on_log))
    stack.enter_context(verifier).wait_ready()
    runtime = verifier.model_info().runtime
    sides.runtime = f"{runtime.device}, {runtime.dtype}, {runtime.kernels}"
    sides.dtype = runtime.dtype

    no_model: dict[str, Any] = {
        name: value for name, value in vars(DraftConfig()).items() if name.startswith("draft_")
    }
    configs = {LOOKUP: replace(with_model, **no_model, lookup=True)}
    for model in models:
        if model not in sides.refused:
            configs[model] = replace(with_model, draft_model=model)

    # They start one at a time, since each times its model as it starts.
    for name, config in configs.items():
        log = _ServiceLog(on_log)
        http = free_address() if values["baseline_url"] else None
        config = replace(config, listen=free_address(), metrics_listen=free_address(), http=http)
        service = stack.enter_context(Service(config, log_format="json", on_log=log))
        try:
            service.wait_ready(verifier)
        except StartupError as error:
            verifier.check()
            if name == LOOKUP:
                raise
            sides.refused[name] = log.last_error or str(error)
            continue
        sides.clients[name] = stack.enter_context(Client(service.address))
        sides.metrics_addresses[name] = str(config.metrics_listen)
        if http:
            sides.over_http[name] = Baseline(Server(f"http://{http}"), _ANY_MODEL)
    if sides.over_http:
        sides.over_http[PLAIN] = sides.over_http[LOOKUP]
    sides.clients = {PLAIN: sides.clients[LOOKUP], **sides.clients}
    return sides
