"""`draftwire demo`: one reply with speculation and one without, side by side."""

from __future__ import annotations

import time
from dataclasses import dataclass

import click
import grpc
from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftwire import Client, Prompt, Reply
from draftwire_cli.generate import failure
from draftwire_cli.pair import Pair
from draftwire_cli.terminal import INFO_LINE, printable

_ACCEPTED, _CORRECTED = "green", "bold magenta"


@dataclass(frozen=True)
class Run:
    reply: Reply
    tokens_per_second: float | None  # from the first token on; None if that was the only pass


class Demo:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._status = self._console.status("Starting the services")
        self._ready = False

    def log(self, line: str) -> None:
        """Shows a service's progress in one line, and anything worse in full."""
        if not (info := INFO_LINE.fullmatch(line)):
            self._console.print(Text(printable(line), "yellow"))
        elif self._ready:
            return
        elif self._console.is_terminal:
            self._status.update(Text(info[1]))
        else:
            self._console.print(Text(info[1]))

    def run(self, pair: Pair, question: str, max_tokens: int) -> None:
        has_template = self._download(pair)
        prompt: Prompt = [{"role": "user", "content": question}] if has_template else question
        with pair:
            with self._status:
                pair.wait_ready()
            self._ready = True
            try:
                self._describe(pair)
                self._console.print(Text.assemble(("\nPrompt: ", "bold"), printable(question)))
                with Client(pair.draft.address) as client:
                    legend = (
                        ("accepted guesses", _ACCEPTED),
                        ", ",
                        ("the target's own tokens", _CORRECTED),
                    )
                    self._console.print(Text.assemble(("\nSpeculative: ", "bold"), *legend))
                    speculative = self._stream(client, prompt, max_tokens, plain=False)
                    self._console.print(Text("\nPlain:", "bold"))
                    plain = self._stream(client, prompt, max_tokens, plain=True)
            except grpc.RpcError as error:
                raise failure(error, pair.draft.address) from error
        self._compare(speculative, plain)

    def _download(self, pair: Pair) -> bool:
        """Here and not in the services, so that progress shows. Returns whether the target can chat."""
        self._console.print(Text(f"Fetching {' and '.join(name for name, _ in pair.models)}"))
        from draftwire_engine.loading.checkpoint import Checkpoint

        checkpoints = [
            Checkpoint.find(name, revision, **pair.verifier.config.checkpoint_permissions)
            for name, revision in pair.models
        ]
        for checkpoint in checkpoints:
            size = sum(path.stat().st_size for path in checkpoint.weight_files)
            self._console.print(Text(f"{checkpoint.name}: {size / 1e9:.2f} GB of weights"))
        return bool(checkpoints[0].tokenizer().chat_template)

    def _describe(self, pair: Pair) -> None:
        runtime = pair.verifier.model_info().runtime
        self._console.print(
            f"The verifier runs on {runtime.device} in {runtime.dtype} "
            f"(kernels: {runtime.kernels}, acceptance: {runtime.acceptance_backend})."
        )

    def _stream(self, client: Client, prompt: Prompt, max_tokens: int, plain: bool) -> Run:
        responses, times = [], []
        window = 0 if plain else None
        for response in client.stream(
            prompt, temperature=0, max_tokens=max_tokens, max_draft_tokens=window
        ):
            responses.append(response)
            if response.token_ids:
                times.append(time.perf_counter())
            text, split = response.text.encode(), response.accepted_text_bytes
            accepted, own = printable(text[:split].decode()), printable(text[split:].decode())
            self._console.print(
                Text.assemble((accepted, _ACCEPTED), (own, "" if plain else _CORRECTED)), end=""
            )
        self._console.print()
        later_tokens = sum(len(response.token_ids) for response in responses[2:])
        return Run(
            Reply.join(responses), later_tokens / (times[-1] - times[0]) if later_tokens else None
        )

    def _compare(self, speculative: Run, plain: Run) -> None:
        table = Table("", "tokens", "target passes", "guesses accepted", "tokens/s", box=None)
        for name, run in (("speculative", speculative), ("plain", plain)):
            usage, rate = run.reply.finish, run.tokens_per_second
            guesses = (
                f"{usage.accepted_tokens} of {usage.drafted_tokens}"
                if usage.drafted_tokens
                else "-"
            )
            table.add_row(
                name,
                str(usage.output_tokens),
                str(usage.target_passes),
                guesses,
                f"{rate:.1f}" if rate else "-",
            )
        self._console.print()
        self._console.print(table, soft_wrap=False)
        if speculative.tokens_per_second and plain.tokens_per_second:
            ratio = speculative.tokens_per_second / plain.tokens_per_second
            self._console.print(
                f"\nSpeculative decoding ran at [bold]{ratio:.2f} times[/] the speed of plain."
            )
        if speculative.reply.token_ids != plain.reply.token_ids:
            raise click.ClickException(
                "the two texts differ; in 16 bits, rounding can flip a near-tie"
            )
        self._console.print("The two texts are the same.")
