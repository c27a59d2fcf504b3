"""`draftwire demo`: one reply with speculation and one without, side by side."""

from __future__ import annotations

from functools import partial

import click
import grpc
from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftwire import Client, GenerateResponse, Prompt
from draftwire_cli.evaluate import measure
from draftwire_cli.evaluate.measure import Timing, decode_rate
from draftwire_cli.generate import failure
from draftwire_cli.pair import Pair
from draftwire_cli.service_logs import LogEntry
from draftwire_cli.terminal import printable

_ACCEPTED_STYLE = "green"
_CORRECTED_STYLE = "bold magenta"
# On ordinary prompts, the default pair gets about 3.5 tokens from a pass.
_EASY_TOKENS_A_PASS = 4.0


class Demo:
    """Starts a pair, streams one reply with speculation and without, and compares the two."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._status = self._console.status("Starting the services")
        self._ready = False

    def log(self, line: str) -> None:
        """Shows a line of a service's JSON log: progress in the status line, and problems in full."""
        entry = LogEntry.parse(line)
        message = printable(entry.message)
        if not entry.is_progress:
            self._console.print(Text(message, "yellow"))
        elif self._ready:
            return
        elif self._console.is_terminal:
            self._status.update(Text(message))
        else:
            self._console.print(Text(message))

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
                        ("accepted guesses", _ACCEPTED_STYLE),
                        ", ",
                        ("the target's own tokens", _CORRECTED_STYLE),
                    )
                    self._console.print(Text.assemble(("\nSpeculative: ", "bold"), *legend))
                    speculative = self._stream(client, prompt, max_tokens, plain=False)
                    self._console.print(Text("\nPlain:", "bold"))
                    plain = self._stream(client, prompt, max_tokens, plain=True)
            except grpc.RpcError as error:
                raise failure(error, pair.draft.address) from error
        self._compare(speculative, plain)

    def _download(self, pair: Pair) -> bool:
        """Fetches the checkpoints, and returns whether the target has a chat template.

        The services could fetch them too, but the user would not see the progress.
        """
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

    def _stream(self, client: Client, prompt: Prompt, max_tokens: int, plain: bool) -> Timing:
        timing = measure.generate(
            client,
            prompt,
            on_response=partial(self._show, "" if plain else _CORRECTED_STYLE),
            temperature=0,
            max_tokens=max_tokens,
            max_draft_tokens=0 if plain else None,
        )
        self._console.print()
        return timing

    def _show(self, corrected_style: str, response: GenerateResponse) -> None:
        text = response.text.encode()
        accepted = printable(text[: response.accepted_text_bytes].decode())
        corrected = printable(text[response.accepted_text_bytes :].decode())
        # In a merged response, the later passes' guesses cannot be told from the target's tokens.
        rest_style = corrected_style if response.passes <= 1 else ""
        self._console.print(
            Text.assemble((accepted, _ACCEPTED_STYLE), (corrected, rest_style)), end=""
        )

    def _compare(self, speculative: Timing, plain: Timing) -> None:
        table = Table("", "tokens", "target passes", "guesses accepted", "tokens/s", box=None)
        for name, timing in (("speculative", speculative), ("plain", plain)):
            (usage,) = timing.finishes
            rate = decode_rate([timing])
            table.add_row(
                name,
                str(usage.output_tokens),
                str(usage.target_passes),
                f"{usage.accepted_tokens} of {usage.drafted_tokens}"
                if usage.drafted_tokens
                else "-",
                f"{rate:.1f}" if rate else "-",
            )
        self._console.print()
        self._console.print(table, soft_wrap=False)
        ratio, _ = measure.speed_up([(speculative, plain)]) or (None, None)
        if ratio:
            self._console.print(
                f"\nSpeculative decoding ran at [bold]{ratio:.2f} times[/] the speed of plain."
            )
        (usage,) = speculative.finishes
        if (tokens_a_pass := usage.output_tokens / usage.target_passes) > _EASY_TOKENS_A_PASS:
            self._console.print(
                f"This prompt is an easy one, with {tokens_a_pass:.1f} tokens from each pass. Ordinary "
                "prompts gain less: `draftwire evaluate` measures your own."
            )
        if speculative.outputs != plain.outputs:
            raise click.ClickException(
                "the two texts differ; in 16 bits, rounding can flip a near-tie"
            )
        self._console.print("The two texts are the same.")
