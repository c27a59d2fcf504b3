"""What is compared: plain decoding, each candidate, and perhaps another server."""

from __future__ import annotations

import http.client
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire_cli.evaluate.baseline import Baseline
from draftwire_cli.pair import Service, free_address, pair_configs
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig

PLAIN, LOOKUP, DEPLOYED, BASELINE = "plain", "lookup", "as deployed", "baseline"


@dataclass
class Sides:
    clients: dict[str, Client] = field(default_factory=dict)  # PLAIN, then the candidates
    baseline: Baseline | None = None
    refused: dict[str, str] = field(default_factory=dict)  # candidates that cannot draft, and why
    metrics_addresses: dict[str, str] = field(default_factory=dict)
    target: str = ""
    runtime: str = ""
    dtype: str = ""  # unknown for a deployment

    def added_bytes(self) -> dict[str, float]:
        """Over a draft service with no model, on the host and on a GPU."""
        names = ("process_resident_memory_bytes", "draftwire_device_memory")
        scraped = {name: scrape(address) for name, address in self.metrics_addresses.items()}
        sizes = {name: sum(own.get(metric, 0) for metric in names) for name, own in scraped.items()}
        return {name: max(0, size - sizes[LOOKUP]) for name, size in sizes.items()}


def scrape(address: str) -> dict[str, float]:
    """Each series as `name{value,...}`, and each name's sum as `name`."""
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    values: dict[str, float] = {}
    for sample in (
        own for family in text_string_to_metric_families(text) for own in family.samples
    ):
        values[sample.name] = values.get(sample.name, 0) + sample.value
        if sample.labels:
            values[f"{sample.name}{{{','.join(sample.labels.values())}}}"] = sample.value
    return values


def of_deployment(client: Client, address: str) -> Sides:
    return Sides({PLAIN: client, DEPLOYED: client}, target=f"the deployment at {address}")


def _objections(values: Mapping[str, Any], models: Sequence[str]) -> dict[str, str]:
    """From tokenizers and configurations, so that no weights download for nothing."""
    from draftwire_draft.drafting.vocabulary import DraftVocabulary
    from draftwire_engine.loading.checkpoint import Checkpoint

    config, found = pair_configs(values)[0], {}
    target = (
        Checkpoint.find(
            config.target_model, config.target_revision, **config.checkpoint_permissions
        )
        .tokenizer()
        .get_vocab()
    )
    for model in models:
        try:
            own = DraftVocabulary(
                model,
                Checkpoint.find(model, None, **config.checkpoint_permissions)
                .tokenizer()
                .get_vocab(),
            )
            if mismatch := own.mismatch_with(target):
                found[model] = mismatch
        except StartupError as error:
            found[model] = str(error)
    return found


def start_local(
    values: Mapping[str, Any],
    models: Sequence[str],
    stack: ExitStack,
    on_log: Callable[[str], None],
) -> Sides:
    """One verifier, with a draft service for each model and one for the lookup alone."""
    values = {**values, "grace_period": 0, "draft_model": next(iter(models), None)}
    sides = Sides(refused=_objections(values, models), target=values["target_model"])
    verifier_config, with_model = pair_configs(values)
    verifier = stack.enter_context(Service(verifier_config, on_log=on_log))
    verifier.wait_ready()
    runtime = verifier.model_info().runtime
    sides.runtime, sides.dtype = (
        f"{runtime.device}, {runtime.dtype}, {runtime.kernels}",
        runtime.dtype,
    )

    defaults: dict[str, Any] = {
        k: v for k, v in vars(DraftConfig()).items() if k.startswith("draft_")
    }
    configs = {LOOKUP: replace(with_model, **defaults, lookup=True)}
    configs |= {
        own: replace(with_model, draft_model=own) for own in models if own not in sides.refused
    }
    for name, config in configs.items():  # one at a time, since each times its model as it starts
        lines: list[str] = []

        def log(line: str, lines: list[str] = lines) -> None:
            lines.append(line)
            on_log(line)

        config = replace(config, listen=free_address(), metrics_listen=free_address())
        service = stack.enter_context(Service(config, on_log=log))
        try:
            service.wait_ready(verifier)
        except StartupError as error:
            verifier.check()
            if name == LOOKUP:
                raise
            sides.refused[name] = lines[-1].partition(": ")[2] if lines else str(error)
            continue
        sides.clients[name] = stack.enter_context(Client(service.address))
        sides.metrics_addresses[name] = str(config.metrics_listen)
    sides.clients = {PLAIN: sides.clients[LOOKUP], **sides.clients}
    return sides
