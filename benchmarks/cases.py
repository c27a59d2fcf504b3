"""The cases that run against the services. Each returns its figures by name."""

from __future__ import annotations

import os
import secrets
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opentelemetry import trace

from benchmarks import editing, heads, http_streams, in_process
from benchmarks.figures import Figures, against_plain, same_ids, stream_rate
from benchmarks.llama_cpp import SPECULATIVE_SETTINGS
from benchmarks.otlp import OtlpReceiver
from benchmarks.proxy import Proxy
from benchmarks.rig import Rig, memory_gib
from benchmarks.start_up import start_up
from benchmarks.timing import generate, generate_together, interleave, prefill_rate
from draftwire import Client
from draftwire_cli.evaluate.measure import Timing, decode_rate, speed_up

Side = Callable[[Any], Timing]


def _cold(client: Client, prompt: Sequence[int], **options: Any) -> Timing:
    """Times a generation whose prompt cannot be in the prefix cache."""
    return generate(client, prompt, cache_salt=secrets.token_hex(8), **options)


def _both(run: Callable[..., Timing], client: Client, **options: Any) -> dict[str, Side]:
    """Returns the plain and the speculative side of one draft service."""
    return {
        "plain": partial(run, client, max_draft_tokens=0, **options),
        "speculative": partial(run, client, **options),
    }


def _prefixed(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix}, {name}": value for name, value in figures.items()}


def one_stream(rig: Rig) -> Figures:
    """Greedy, nothing cached, beside llama.cpp; then the ids are checked against transformers."""
    with ExitStack() as stack:
        verifier = stack.enter_context(rig.verifier(cache_gib=1))
        sides = _both(_cold, stack.enter_context(rig.client(verifier.address)))
        if rig.llama_cpp:
            for name, flags in {"llama.cpp": (), **SPECULATIVE_SETTINGS}.items():
                sides[name] = stack.enter_context(rig.llama_cpp.side(flags))
        # This warms every side up.
        interleave(sides, [rig.long_text(24)])
        timings = interleave(sides, rig.prompts)
        figures = against_plain(timings)
        figures["verifier's peak memory, GiB"] = memory_gib(verifier, "VmHWM")

    figures |= {f"{name}: prefill tokens/s": prefill_rate(runs) for name, runs in timings.items()}
    if rig.llama_cpp:
        ours = timings["plain"]
        theirs = timings["llama.cpp"]
        best = max(decode_rate(timings[name]) for name in SPECULATIVE_SETTINGS)
        figures["plain / llama.cpp"] = decode_rate(ours) / decode_rate(theirs)
        figures["prefill / llama.cpp"] = prefill_rate(ours) / prefill_rate(theirs)
        figures["speculative / llama.cpp's best"] = decode_rate(timings["speculative"]) / best
    outputs = [timing.outputs[0] for timing in timings["speculative"]]
    figures["ids equal transformers in float32"] = in_process.equals_stock(rig, outputs)
    return figures


def checkouts(rig: Rig) -> Figures:
    """One greedy stream with nothing cached, on this checkout and on --other-checkout."""
    assert rig.other_checkout
    folders = {"this": Path(__file__).resolve().parents[1], "other": rig.other_checkout}
    sides: dict[str, Side] = {}
    with ExitStack() as stack:
        for checkout, folder in folders.items():
            services = rig.from_checkout(folder)
            verifier = stack.enter_context(services.verifier(cache_gib=1))
            client = stack.enter_context(services.client(verifier.address))
            sides |= {f"{checkout}, {mode}": side for mode, side in _both(_cold, client).items()}
            # A checkout that was not built falls back to torch, which would flatter the other.
            runtime = verifier.model_info().runtime
            print(f"  {checkout} is {folder}: {runtime.kernels}; {runtime.acceptance_backend}")
        # This warms every side up.
        interleave(sides, [rig.long_text(24)])
        timings = interleave(sides, rig.prompts)

    figures: Figures = {f"{name}: tokens/s": decode_rate(runs) for name, runs in timings.items()}
    for mode in ("plain", "speculative"):
        this = timings[f"this, {mode}"]
        other = timings[f"other, {mode}"]
        ratio, interval = speed_up(list(zip(this, other, strict=True))) or (0.0, None)
        figures[f"{mode}: this / other"] = ratio
        if interval:
            figures[f"{mode}: this / other, 95% interval from"] = interval[0]
            figures[f"{mode}: this / other, 95% interval to"] = interval[1]
        figures[f"{mode}: prefill, this / other"] = prefill_rate(this) / prefill_rate(other)
        figures[f"{mode}: ids equal the other's"] = same_ids(this, other)
    return figures


def sampled(rig: Rig) -> Figures:
    """One stream at temperature 0.7."""
    with rig.verifier(cache_gib=3) as verifier, rig.client(verifier.address) as client:
        rig.cache_prompts(client)
        return against_plain(
            interleave(_both(generate, client, temperature=0.7, seed=1), rig.prompts)
        )


def many_streams(rig: Rig) -> Figures:
    """Two streams at once, and sixteen."""
    prompts = rig.prompts
    pairs = [prompts[index : index + 2] for index in range(0, len(prompts), 2)]
    sixteen = [prompts[index % len(prompts)] for index in range(16)]
    with rig.verifier(cache_gib=3) as verifier, rig.client(verifier.address) as client:
        rig.cache_prompts(client)
        sides = _both(generate_together, client)
        two = against_plain(interleave(sides, pairs))
        many = against_plain(interleave(sides, [sixteen] * 6))
    return _prefixed("2 streams", two) | _prefixed("16 streams", many)


def lookup_streams(rig: Rig) -> Figures:
    """Four streams at once, with no draft model."""
    fours = [rig.prompts[index : index + 4] for index in range(0, len(rig.prompts), 4)]
    with (
        rig.verifier(cache_gib=3) as verifier,
        rig.client(verifier.address, draft_model=None) as client,
    ):
        rig.cache_prompts(client)
        timings = interleave(_both(generate_together, client), fours * 4)
    each = stream_rate(timings["speculative"]) / stream_rate(timings["plain"])
    return against_plain(timings) | {"each stream, speculative / plain": each}


def hard_conditions(rig: Rig) -> Figures:
    """A draft with random weights, and a good one 100 ms away."""
    with ExitStack() as stack:
        useless = stack.enter_context(tempfile.TemporaryDirectory())
        in_process.save_random_twin(rig.draft_model, useless)
        near = stack.enter_context(rig.verifier(cache_gib=3)).address
        far = stack.enter_context(Proxy(near, 0.1)).address
        clients = {
            "useless draft": stack.enter_context(rig.client(near, draft_model=useless)),
            "useless draft, no lookup": stack.enter_context(
                rig.client(near, draft_model=useless, lookup=False)
            ),
            "100 ms round trip": stack.enter_context(rig.client(far)),
        }
        # Only the good draft is warmed, since a useless one should pay for its prefill.
        rig.cache_prompts(clients["100 ms round trip"])
        sides: dict[str, Side] = {
            name: partial(generate, client) for name, client in clients.items()
        }
        sides["plain"] = partial(generate, clients["useless draft"], max_draft_tokens=0)
        return against_plain(interleave(sides, rig.prompts))


def separate_cores(rig: Rig) -> Figures:
    """A core for each service and a 50 ms round trip, with and without drafting ahead."""
    verifier_core, draft_core, *_ = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        verifier = stack.enter_context(rig.verifier(cache_gib=3, core=verifier_core))
        far = stack.enter_context(Proxy(verifier.address, 0.05)).address
        ahead = stack.enter_context(rig.client(far, draft_core))
        without = stack.enter_context(rig.client(far, draft_core, draft_ahead="off"))
        rig.cache_prompts(ahead, without)
        rivals: dict[str, Side] = {
            "plain": partial(generate, without, max_draft_tokens=0),
            "not ahead, automatic": partial(generate, without),
            "not ahead, window 3": partial(generate, without, max_draft_tokens=3),
            "not ahead, window 5": partial(generate, without, max_draft_tokens=5),
        }
        timings = interleave({"ahead": partial(generate, ahead), **rivals}, rig.prompts)
    best = max(decode_rate(timings[name]) for name in rivals)
    return against_plain(timings) | {"ahead / best without": decode_rate(timings["ahead"]) / best}


def prefix_cache(rig: Rig) -> Figures:
    """The first token after 1,000 cached and 32 new tokens."""
    cached = []
    uncached = []
    with rig.verifier(cache_gib=2) as verifier, rig.client(verifier.address) as client:
        for offset in (0, 1100):
            prompt = rig.long_text(1032, offset)
            generate(client, prompt[:1000], max_tokens=2)
            cached.append(generate(client, prompt, max_tokens=4))
            uncached.append(_cold(client, prompt, max_tokens=4))
    hit = statistics.mean(timing.first_token - timing.sent for timing in cached)
    miss = statistics.mean(timing.first_token - timing.sent for timing in uncached)
    return {
        "cached: seconds to the first token": hit,
        "uncached: seconds to the first token": miss,
        "uncached / cached": miss / hit,
        "ids equal uncached": same_ids(cached, uncached),
    }


def scaling(rig: Rig) -> Figures:
    """Ten times the streams, then ten times the context and output."""
    figures: Figures = {}
    # Each size is the number of streams, the prompt's length and the output's length.
    growth = {"streams": ((2, 32, 20), (20, 32, 20)), "context": ((1, 200, 20), (1, 2000, 200))}
    for name, sizes in growth.items():
        with rig.verifier(cache_gib=3) as verifier, rig.client(verifier.address) as client:
            seconds = []
            memory = []
            tokens = []
            for streams, prompt, output in sizes:
                prompts = [rig.long_text(prompt, 41 * index) for index in range(streams)]
                salt = secrets.token_hex(8)
                run = generate_together(
                    client, prompts, max_tokens=output, ignore_eos=True, cache_salt=salt
                )
                seconds.append(run.last_token - run.sent)
                memory.append(memory_gib(verifier, "VmRSS"))
                tokens.append(streams * (prompt + output))
            cache_gib = 3 * tokens[1] / verifier.model_info().cache_tokens
        figures[f"10 times the {name}: time"] = seconds[1] / seconds[0]
        figures[f"10 times the {name}: memory"] = memory[1] / memory[0]
        added_gib = memory[1] - memory[0]
        figures[f"10 times the {name}: added memory / its tokens' cache"] = added_gib / cache_gib
    return figures


def prediction(rig: Rig) -> Figures:
    """Renames a variable in a function of 40 lines, with that function as the prediction."""
    chat = [{"role": "user", "content": editing.REQUEST}]
    with rig.verifier(cache_gib=2) as verifier, rig.client(verifier.address) as client:
        generate(client, chat, max_tokens=3, max_draft_tokens=1)
        sides = _both(generate, client, max_tokens=450)
        sides["predicted"] = partial(generate, client, max_tokens=450, prediction=editing.FUNCTION)
        timings = interleave(sides, [chat] * 2)
    reply = "".join(response.text for response in timings["plain"][0].responses).splitlines()
    lines = editing.FUNCTION.splitlines()
    return against_plain(timings) | {
        "lines unchanged": sum(line in reply for line in lines) / len(lines)
    }


def tracing(rig: Rig) -> Figures:
    """A pair with every span and metric exported, against itself unsampled and a pair with none."""

    def under_a_trace(client: Client, sampled: bool, prompt: Sequence[int]) -> Timing:
        ids = secrets.randbits(128), secrets.randbits(64)
        parent = trace.SpanContext(*ids, is_remote=True, trace_flags=trace.TraceFlags(sampled))
        with trace.use_span(trace.NonRecordingSpan(parent)):
            return generate(client, prompt)

    with ExitStack() as stack:
        enter = stack.enter_context
        receiver = enter(OtlpReceiver())
        # Exports are frequent, so that their cost falls on the side that caused it.
        variables = (f"OTEL_EXPORTER_OTLP_ENDPOINT={receiver.url}", "OTEL_BSP_SCHEDULE_DELAY=250")
        watched = replace(rig, launcher=("env", *variables))
        silent = enter(rig.client(enter(rig.verifier(cache_gib=3)).address))
        exporting = enter(watched.client(enter(watched.verifier(cache_gib=3)).address))
        rig.cache_prompts(silent, exporting)
        receiver.spans.clear()
        sides: dict[str, Side] = {
            "no telemetry": partial(generate, silent),
            "unsampled": partial(under_a_trace, exporting, False),
            "traced": partial(under_a_trace, exporting, True),
        }
        timings = interleave(sides, rig.prompts * 2)
    rates = {name: decode_rate(runs) for name, runs in timings.items()}
    return {f"{name}: tokens/s": rate for name, rate in rates.items()} | {
        "traced / unsampled": rates["traced"] / rates["unsampled"],
        "traced / no telemetry": rates["traced"] / rates["no telemetry"],
        "spans a generation": len(receiver.spans) / len(timings["traced"]),
    }


def simulated(rig: Rig) -> Figures:
    """Many streams on a simulated accelerator, over what that device alone could decode plainly."""
    return rig.simulation.run(rig.repeats)


def http(rig: Rig) -> Figures:
    """256 streamed HTTP completions from a one-layer model, beside vLLM."""
    return http_streams.compare(rig.vllm, rig.repeats)


CASES: dict[str, Callable[[Rig], Figures]] = {
    "one-stream": one_stream,
    "checkouts": checkouts,
    "sampled": sampled,
    "many-streams": many_streams,
    "lookup-streams": lookup_streams,
    "hard-conditions": hard_conditions,
    "own-cores": separate_cores,
    "prefix-cache": prefix_cache,
    "scaling": scaling,
    "prediction": prediction,
    "tracing": tracing,
    "profile": in_process.profile,
    "simulated": simulated,
    "useless-head": heads.useless_head,
    "useless-head-simulated": heads.useless_head_simulated,
    "head-and-lookup": heads.head_and_lookup,
    "http": http,
    "start-up": start_up,
}
# These make their own model and prompts.
SIMULATED_CASES = {"simulated", "useless-head-simulated", "head-and-lookup"}
SYNTHETIC_CASES = {*SIMULATED_CASES, "http"}
