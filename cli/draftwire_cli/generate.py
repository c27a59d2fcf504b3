"""`draftwire generate`: a client for the shell."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import click
import grpc
from google.protobuf.json_format import MessageToJson
from opentelemetry import trace

from draftwire import Client, Credentials, GenerateResponse, Prompt, build_request
from draftwire.transport import DRAFT_ADDRESS
from draftwire_cli import process
from draftwire_cli.flags import addresses_flag, credentials, flag
from draftwire_cli.terminal import printable
from draftwire_serving.handshakes import tls_hint
from draftwire_serving.settings import JSON_OBJECT, seconds
from draftwire_serving.telemetry import export


def _logit_bias(text: str) -> tuple[int, float]:
    token, separator, value = text.partition("=")
    if not separator:
        raise ValueError(f"{text!r} is not ID=VALUE")
    return int(token), float(value)


def _likely_cause(error: grpc.RpcError, address: str) -> str | None:
    """Returns a question that points to the likely cause of a failed call, if there is one."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return f"does --token or --token-file give a token that {address} accepts?"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return f"is {address} a draft service, and not a verifier?"
    if error.code() != grpc.StatusCode.UNAVAILABLE:
        return None
    hint = tls_hint(error.details() or "", address)
    return hint or f"are the services at {address} running and ready?"


def failure(error: grpc.RpcError, address: str) -> click.ClickException:
    """Returns a failed call as an error that the command prints."""
    cause = _likely_cause(error, address)
    hint = f" ({cause})" if cause else ""
    message = f"{error.code().name}: {printable(error.details() or '')}{hint}"
    return click.ClickException("\n".join([message, *getattr(error, "__notes__", ())]))


def take_credentials(values: dict[str, Any]) -> Credentials:
    """Removes the flags of `flags.credentials` from `values`, and builds `Credentials` from them."""
    names = inspect.signature(Credentials).parameters
    try:
        return Credentials(**{name: values.pop(name) for name in names})
    except (OSError, ValueError) as error:
        raise click.UsageError(str(error)) from error


def _prompt(text: str, system: str | None, raw: bool) -> Prompt:
    """Returns the PROMPT argument as a chat, or as plain text if `raw`."""
    if text == "-":
        text = sys.stdin.read()
    if raw and system is not None:
        raise click.UsageError("--system needs a chat, so it cannot go with --raw")
    if raw:
        return text
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": text}]


def _print_response(response: GenerateResponse, as_json: bool) -> None:
    if as_json:
        print(MessageToJson(response, preserving_proto_field_name=True, indent=None), flush=True)
        return
    print(printable(response.reasoning), end="", file=sys.stderr, flush=True)
    text = printable(response.text) if sys.stdout.isatty() else response.text
    print(text, end="\n" if response.HasField("finish") else "", flush=True)


@click.command()
@click.argument("prompt")
@addresses_flag("--address", DRAFT_ADDRESS, "The draft services to call.")
@flag("--system", help="A system message.")
@flag("--raw", is_flag=True, help="Continue PROMPT as text, without the chat template.")
@flag("--json", "as_json", is_flag=True, help="Print each response as a line of JSON.")
@flag("--timeout", type=seconds().parse, metavar="SECONDS", help="Give up after this long.")
@flag("--max-tokens", type=int, help="The most tokens to generate. Unset: the rest of the context.")
@flag("--min-tokens", type=int, help="Do not stop before this many tokens.")
@flag("--stop", "stop_strings", multiple=True, help="A stop string. Repeat for more.")
@flag(
    "--stop-token-id",
    "stop_token_ids",
    type=int,
    multiple=True,
    help="A token id that ends the reply. Repeat for more.",
)
@flag("--ignore-eos", is_flag=True, help="Keep generating after an EOS token.")
@flag(
    "--temperature",
    type=float,
    help="0 is greedy. Unless set, this and the next four come from the checkpoint.",
)
@flag("--top-k", type=int, help="Keep the k likeliest tokens.")
@flag("--top-p", type=float, help="Keep the likeliest tokens up to this total probability.")
@flag("--min-p", type=float, help="Keep tokens at least this likely, relative to the likeliest.")
@flag("--repetition-penalty", type=float, help="Penalise tokens in the prompt or output. 1 is off.")
@flag("--presence-penalty", type=float, help="Penalise tokens in the output. 0 is off.")
@flag(
    "--frequency-penalty",
    type=float,
    help="Penalise tokens by their count in the output. 0 is off.",
)
@flag(
    "--logit-bias",
    type=_logit_bias,
    metavar="ID=VALUE",
    multiple=True,
    help="Add VALUE to a token's logit. Repeat for more.",
)
@flag("--seed", type=int, help="Seeds the sampling, to repeat a reply. Unset: random.")
@flag("--choice", type=int, help="The index of an independent sample under the same seed.")
@flag(
    "--top-logprobs", type=int, help="Report this many alternatives for each token. Needs --json."
)
@flag(
    "--max-draft-tokens",
    type=int,
    help="The most guesses to verify in a pass. 0 is plain decoding. Unset: automatic.",
)
@flag("--cache-salt", help="Share cached prefixes only with requests that give this salt.")
@flag(
    "--json-schema",
    type=JSON_OBJECT.parse,
    metavar="JSON",
    help="The reply follows this JSON Schema.",
)
@flag("--regex", help="The reply matches this regular expression.")
@flag("--one-of", "choices", multiple=True, help="The reply is one of these. Repeat for more.")
@flag("--prediction", help="Text that the reply should mostly repeat. It changes only speed.")
@flag(
    "--chat-template-kwargs",
    type=JSON_OBJECT.parse,
    metavar="JSON",
    help="Variables for the chat template.",
)
@flag("--request-id", help="Names the call in the services' logs and spans.")
@credentials("", "the draft services")
def generate(
    prompt: str,
    address: str,
    system: str | None,
    raw: bool,
    as_json: bool,
    timeout: float | None,
    request_id: str | None,
    **options: Any,
) -> None:
    """Stream the reply to PROMPT ("-" reads standard input). Reasoning goes to standard error."""
    if options["top_logprobs"] is not None and not as_json:
        raise click.UsageError("--top-logprobs needs --json")
    options["logit_bias"] = dict(options["logit_bias"])
    options["choices"] = options["choices"] or None
    process.set_environment()
    call_credentials = take_credentials(options)
    try:
        request = build_request(_prompt(prompt, system, raw), **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    with export.tracing("draftwire-client") as traces, Client(address, call_credentials) as client:
        if traces:
            trace.set_tracer_provider(traces)
        try:
            for response in client.stream(request, timeout=timeout, request_id=request_id):
                _print_response(response, as_json)
        except grpc.RpcError as error:
            raise failure(error, address) from error
        except ValueError as error:
            raise click.UsageError(str(error)) from error
