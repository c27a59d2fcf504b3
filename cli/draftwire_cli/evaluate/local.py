"""Starts the services of a trial on this machine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from draftwire import Client
from draftwire_cli.evaluate.baseline import Baseline, Server
from draftwire_cli.evaluate.sides import ANY_MODEL, LOOKUP, PLAIN, Sides, head_side
from draftwire_cli.pair import Service, free_address, pair_configs
from draftwire_cli.service_logs import LogEntry
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig, VerifierConfig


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


def _unsuitable_heads(configs: Mapping[str, VerifierConfig]) -> dict[str, str]:
    """Returns why each unsuitable head does not fit the target, by the name of its side."""
    from draftwire_verifier.rank import find_checkpoint, find_draft_head

    reasons = {}
    for name, config in configs.items():
        try:
            find_draft_head(config, find_checkpoint(config, config.target_revision))
        except StartupError as error:
            reasons[name] = str(error)
    return reasons


def _compile_drafting_kernels() -> None:
    """Fills Numba's cache. A draft service that compiled them would seem to need more memory."""
    import draftwire_draft.drafting.drafter  # noqa: F401  importing it declares the kernels
    from draftwire_speculation.jit import compile_kernels

    compile_kernels()


def _sharing_gpu(config: VerifierConfig, num_verifiers: int) -> VerifierConfig:
    """Gives a verifier an equal share of its GPU, unless the user has set its cache's size."""
    from draftwire_engine import devices

    if num_verifiers == 1 or config.cache_size:
        return config
    if not devices.is_gpu(devices.choose_device(config.device)):
        return config
    return replace(config, memory_fraction=config.or_default("memory_fraction") / num_verifiers)


def _without(config_class: type[DraftConfig | VerifierConfig], prefix: str) -> dict[str, Any]:
    """Returns the changes that unset all of a config's settings whose names begin so."""
    return {name: None for name in config_class.settings() if name.startswith(prefix)}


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


@dataclass
class _Launcher:
    """Starts services one at a time, since each times its model as it starts, and adds their sides."""

    sides: Sides
    stack: ExitStack
    on_log: Callable[[LogEntry], None]
    with_http: bool

    def start(self, config: VerifierConfig | DraftConfig, *others: Service) -> Service:
        """Returns a service once it is ready. If it exits, the error has the reason from its log."""
        log = _ServiceLog(self.on_log)
        service = self.stack.enter_context(Service(config, log_format="json", on_log=log))
        try:
            service.wait_ready(*others)
        except StartupError as error:
            raise StartupError(log.last_error or str(error)) from error
        return service

    def add_side(self, name: str, config: DraftConfig, verifier: Service) -> None:
        metrics = free_address()
        http = free_address() if self.with_http else None
        config = replace(
            config,
            listen=free_address(),
            metrics_listen=metrics,
            http=http,
            verifier_address=verifier.address,
        )
        service = self.start(config, verifier)
        self.sides.clients[name] = self.stack.enter_context(Client(service.address))
        # A head's memory is in its verifier, beside another copy of the target.
        if config.draft_model or name == LOOKUP:
            self.sides.metrics_addresses[name] = metrics
        if http:
            self.sides.over_http[name] = Baseline(Server(f"http://{http}"), ANY_MODEL)


def start_local(
    values: Mapping[str, Any],
    models: Sequence[str],
    stack: ExitStack,
    on_log: Callable[[LogEntry], None],
) -> Sides:
    """Starts a verifier with a draft service for the lookup and for each model, and a pair for each head."""
    heads = values["heads"]
    first_candidates = {
        "draft_model": next(iter(models), None),
        "draft_head": next(iter(heads), None),
    }
    with_head, with_model = pair_configs({**values, **first_candidates, "grace_period": 0})
    no_head = replace(with_head, **_without(VerifierConfig, "draft_head"))
    no_model = replace(with_model, **_without(DraftConfig, "draft_"))
    head_configs = {
        head_side(head): replace(with_head, draft_head=head, listen=free_address())
        for head in heads
    }
    refused = _unsuitable_drafts(no_head, models) | _unsuitable_heads(head_configs)
    num_verifiers = 1 + len(head_configs.keys() - refused.keys())

    _compile_drafting_kernels()
    sides = Sides(refused=refused, target=values["target_model"])
    launcher = _Launcher(sides, stack, on_log, with_http=bool(values["baseline_url"]))
    verifier = launcher.start(_sharing_gpu(no_head, num_verifiers))
    runtime = verifier.model_info().runtime
    sides.runtime = f"{runtime.device}, {runtime.dtype}, {runtime.kernels}"
    sides.dtype = runtime.dtype

    launcher.add_side(LOOKUP, replace(no_model, lookup=True), verifier)
    for name in [*models, *head_configs]:
        if name in refused:
            continue
        try:
            if name in head_configs:
                head_verifier = launcher.start(_sharing_gpu(head_configs[name], num_verifiers))
                launcher.add_side(name, no_model, head_verifier)
            else:
                launcher.add_side(name, replace(with_model, draft_model=name), verifier)
        except StartupError as error:
            verifier.check()
            refused[name] = str(error)

    sides.clients = {PLAIN: sides.clients[LOOKUP], **sides.clients}
    if sides.over_http:
        sides.over_http[PLAIN] = sides.over_http[LOOKUP]
    return sides
