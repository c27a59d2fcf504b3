"""Finds where a reply differs from plain decoding's, and how close the target's choice was there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from draftwire import Resume
from draftwire_cli.evaluate.measure import Timing

NEUTRAL_SAMPLING = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
"""The values that turn off what a model's own defaults may turn on."""

# A logit bias this large makes the target choose the token.
_FORCING_BIAS = 1e6
# Below this temperature the target is greedy, and adds no noise.
_GREEDY_TEMPERATURE = 1e-5
# This stands for the token after a reply's last.
_END = -1


@dataclass(frozen=True)
class Divergence:
    """The first position in a reply at which a side's token differs from plain decoding's."""

    line: int
    position: int
    plain_token: int
    token: int
    # The gap between the two tokens' scores, or None if one of them was not allowed there.
    margin: float | None
    # With a filter or a penalty, rounding can also move a token across a cut, whatever its margin.
    is_filtered: bool = False


def _is_filtered(options: Mapping[str, Any]) -> bool:
    neutral = NEUTRAL_SAMPLING | {"presence_penalty": 0, "frequency_penalty": 0}
    return any(options.get(name, value) != value for name, value in neutral.items())


def locate(
    line: int,
    plain: Timing,
    other: Timing,
    options: Mapping[str, Any],
    generate_plainly: Callable[..., Timing],
) -> Divergence:
    """Finds two replies' first difference, and asks the target for both tokens' scores there."""
    truth = [*plain.outputs[0], _END]
    output = [*other.outputs[0], _END]
    position = 0
    while truth[position] == output[position]:
        position += 1
    tokens = truth[position], output[position]
    if _END in tokens:
        return Divergence(line, position, *tokens, None)

    # A bias forces each token in turn, and logprobs come from the logits before the bias.
    forced = (
        generate_plainly(
            resume=Resume(output_token_ids=truth[:position]),
            max_tokens=position + 1,
            top_logprobs=0,
            logit_bias={token: _FORCING_BIAS},
        )
        for token in tokens
    )
    first, second = (timing.responses[-1].logprobs[0] for timing in forced)
    if (first.token_id, second.token_id) != tokens:
        return Divergence(line, position, *tokens, None)
    margin = first.logprob - second.logprob
    if options["temperature"] >= _GREEDY_TEMPERATURE:
        import torch

        from draftwire_accept.noise import gumbel

        noise = gumbel(
            options["seed"], 0, plain.prompt_tokens + position, max(tokens) + 1, torch.device("cpu")
        )
        margin += options["temperature"] * float(noise[tokens[0]] - noise[tokens[1]])
    return Divergence(line, position, *tokens, abs(margin), _is_filtered(options))
