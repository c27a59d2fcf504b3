"""The `draftwire` command, and those of its subcommands that run services."""

from __future__ import annotations

import io
import logging
import os
import sys
from typing import Any

import click
from opentelemetry.metrics import NoOpMeter

from draftwire_cli import flags, process
from draftwire_cli.doctor import build_extension, doctor
from draftwire_cli.evaluate.command import evaluate
from draftwire_cli.generate import generate
from draftwire_cli.pair import Pair, check_ports, free_address, pair_configs
from draftwire_cli.pairing import Pairing
from draftwire_cli.vllm.command import VllmCommand, translation_of
from draftwire_engine.errors import StartupError
from draftwire_serving.access import Access
from draftwire_serving.config import DraftConfig, VerifierConfig
from draftwire_serving.phases import importing
from draftwire_serving.settings import FRACTION
from draftwire_verifier.process.launch import fork_engine

logger = logging.getLogger(__name__)


class Commands(click.Group):
    """A command group that prints a `StartupError` as a message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="draftwire")
def main() -> None:
    """Speculative decoding as two gRPC services."""
    process.replace_closed_streams()
    process.exempt_loopback_from_proxies()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the locale cannot encode, rather than fail halfway through a reply.
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (generate, evaluate, doctor, build_extension):
    main.add_command(command)


@main.command()
@flags.target_model(required=True)
@flags.of(VerifierConfig, "listen")
@flags.verifier_tuning
@flags.loading
@flags.serving
@flags.logging
def verifier(log_level: str, log_format: str, **values: Any) -> None:
    """Run the verifier service, which hosts the target model."""
    config = VerifierConfig(**values)
    process.prepare(log_level, log_format, config.tensor_parallel)
    process.log_start("verifier", config)
    pairing = Pairing.from_environment()
    # Both of the verifier's processes need torch. Importing it starts neither a GPU nor OpenMP.
    with importing("torch"):
        import torch  # noqa: F401
    # The fork comes next: a child can use neither a GPU nor OpenMP threads that its parent has started.
    engine = fork_engine(config, pairing.preflight if pairing else None)
    with importing("the verifier's API"):
        from draftwire_verifier.server import running

    process.serve_until_signalled(running(config, engine))


@main.command()
@flags.of(DraftConfig, "verifier_address")
@flags.draft_model()
@flags.of(DraftConfig, "listen")
@flags.draft_tuning
@flags.loading
@flags.generating
@flags.serving
@flags.credentials("verifier_", "the verifiers")
@flags.logging
def draft(log_level: str, log_format: str, **values: Any) -> None:
    """Run the draft service, which clients call."""
    config = DraftConfig(**values)
    process.prepare(log_level, log_format)
    process.log_start("draft service", config)
    if config.workers > 1:
        from draftwire_cli.workers import run_workers

        process.exit_on_signals()
        run_workers(config, log_level=log_level, log_format=log_format)
        return
    with importing("the draft service"):
        from draftwire_draft.server import running

    process.serve_until_signalled(running(config))


@main.command(cls=VllmCommand)
@flags.target_model(required=True)
@flags.draft_model()
@flags.of(DraftConfig, "listen")
@flags.verifier_tuning
@flags.draft_tuning
@flags.loading
@flags.generating
@flags.serving
@flags.address_flag("--verifier-metrics-listen", None, "Serve the verifier's metrics here.")
@flags.flag("--gpu-memory-utilization", type=FRACTION.parse, hidden=True, help="As in vLLM.")
@flags.flag("--quantization", hidden=True, help="As in vLLM.")
@flags.logging
def serve(log_level: str, log_format: str, **values: Any) -> None:
    """Run both services, as two processes.

    It also takes the command line of `vllm serve`, whose flags are listed last.
    """
    process.exit_on_signals()
    process.prepare(log_level, log_format)
    translation = translation_of(click.get_current_context())
    for level, note in translation.notes:
        logger.log(level, "%s", note)
    os.environ.update(translation.environment)

    verifier, draft = pair_configs(values)
    # The draft service would find these mistakes only after its imports.
    check_ports(draft)
    Access(draft, NoOpMeter(__name__))
    pairing = Pairing(draft, values["gpu_memory_utilization"], values["quantization"])
    with Pair(verifier, draft, pairing, log_level=log_level, log_format=log_format) as pair:
        pair.watch()


@main.command()
@flags.target_model(default=flags.DEFAULT_TARGET)
@flags.draft_model(default=flags.DEFAULT_DRAFT)
@flags.flag(
    "--prompt",
    default="Write a Python function that checks whether a number is prime.",
    help="The question to put to the model.",
)
@flags.flag(
    "--max-tokens", type=click.IntRange(min=2), default=128, help="The most tokens in the reply."
)
@flags.verifier_tuning
@flags.draft_tuning
@flags.loading
def demo(prompt: str, max_tokens: int, **values: Any) -> None:
    """Compare speculative with plain decoding on this machine."""
    from draftwire_cli.demo import Demo

    process.exit_on_signals(status=130)
    show = Demo()
    configs = pair_configs({**values, "listen": free_address(), "grace_period": 0})
    show.run(Pair(*configs, log_format="json", on_log=show.log), prompt, max_tokens)
