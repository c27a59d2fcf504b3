"""Selection and acceptance in plain torch. This defines what the native backends must return."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from draftwire_accept.batch import (
    AcceptRequest,
    Candidate,
    Failure,
    Logprobs,
    Outcome,
    SamplingParams,
)
from draftwire_accept.input_batch import SamplingBatch
from draftwire_accept.interface import Backend, check_logits
from draftwire_accept.noise import gumbel
from draftwire_accept.ragged import Floats, Ints
from draftwire_accept.results import Acceptance


def adjust(raw: torch.Tensor, request: AcceptRequest, node: int) -> torch.Tensor:
    """Applies bias, penalties and masks to the row that follows guess `node` (-1 for the root)."""
    params = request.params
    logits = raw.to(torch.float32, copy=True)
    guessed = [request.guesses[index] for index in request.path_to(node)]
    history = [*request.token_ids, *guessed]

    # A draft's head may lack the target's highest ids.
    bias = {token: value for token, value in params.logit_bias.items() if token < len(logits)}
    if bias:
        logits[list(bias)] += logits.new_tensor(list(bias.values()))
    if params.penalised:
        ids = torch.tensor(history, device=logits.device)
        seen = torch.bincount(ids, minlength=len(logits))[: len(logits)] > 0
        counts = torch.bincount(ids[request.prompt_length :], minlength=len(logits))[: len(logits)]
        penalty = logits.new_tensor(params.repetition_penalty)
        logits = logits.where(~seen, torch.where(logits > 0, logits / penalty, logits * penalty))
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)

    too_early = len(history) - request.prompt_length < params.min_tokens
    masked = params.banned_ids | params.stop_ids if too_early else params.banned_ids
    logits[[token for token in masked if token < len(logits)]] = -math.inf
    if node in request.masks:
        bits = np.unpackbits(np.frombuffer(request.masks[node], np.uint8), bitorder="little")
        logits[torch.from_numpy(bits[: len(logits)] == 0).to(logits.device)] = -math.inf
    return logits


def survivors(logits: torch.Tensor, scaled: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """Returns which tokens pass top-k, top-p and min-p. Tokens tied at a threshold all pass.

    `scaled` is the logits less their maximum, over the temperature. All tensors are [vocab_size].
    """
    keep = scaled.exp() >= params.min_p
    if not params.top_k and params.top_p == 1:
        return keep
    descending, order = logits.sort(descending=True)
    # For each token, the number of logits that are strictly larger.
    larger = torch.searchsorted(-descending, -logits)
    if params.top_k:
        in_top_k = larger < params.top_k
        keep &= in_top_k
        scaled = scaled.where(in_top_k, -math.inf)
    if params.top_p < 1:
        mass = scaled[order].double().softmax(0)
        keep &= (mass.cumsum(0) - mass)[larger] < params.top_p
    return keep


def noisy_scores(logits: torch.Tensor, request: AcceptRequest, node: int) -> torch.Tensor:
    """Returns scores whose argmax is a sample of the filtered distribution: the Gumbel-max trick."""
    params = request.params
    scaled = (logits - logits.max()) / logits.new_tensor(params.temperature)
    position = len(request.token_ids) + len(request.path_to(node))
    noise = gumbel(params.seed, params.choice, position, len(logits), logits.device)
    return (scaled + noise).where(survivors(logits, scaled, params), -math.inf)


def failure_of(logits: torch.Tensor) -> Failure | None:
    """Returns why no token can be chosen from a row, or None."""
    # The maximum is NaN if any logit is.
    peak = float(logits.max())
    if math.isfinite(peak):
        return None
    return Failure.ALL_MASKED if peak == -math.inf else Failure.NOT_FINITE


def select(raw: torch.Tensor, request: AcceptRequest, node: int) -> int:
    """Returns the token that follows guess `node`, or a `Failure`. The lowest id wins a tie."""
    logits = adjust(raw, request, node)
    if failure := failure_of(logits):
        return failure
    scores = logits if request.params.greedy else noisy_scores(logits, request, node)
    return int(scores.argmax())


def walk(rows: torch.Tensor, request: AcceptRequest) -> Outcome:
    """Accepts each guess that equals the target's token. Rows that it does not reach are not read."""
    reached = -1
    choice = select(rows[0], request, -1)
    for node, (guess, parent) in enumerate(zip(request.guesses, request.parents, strict=True)):
        if parent == reached and guess == choice:
            reached = node
            choice = select(rows[node + 1], request, node)
    return request.outcome(reached, choice)


def _logprobs(rows: torch.Tensor, outcome: Outcome, count: int) -> list[Logprobs]:
    logprobs = rows[outcome.rows].float().log_softmax(-1)
    chosen = logprobs[list(range(len(logprobs))), outcome.token_ids].tolist()
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [
        Logprobs(logprob, list(zip(top_ids, top_values, strict=True)))
        for logprob, top_ids, top_values in zip(chosen, ids.tolist(), values.tolist(), strict=True)
    ]


def _with_logprobs(
    logits: torch.Tensor, requests: Sequence[AcceptRequest], outcomes: list[Outcome]
) -> list[Outcome]:
    """Adds logprobs to the outcomes of the requests that want them, in place."""
    first_row = 0
    for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True)):
        count = request.params.top_logprobs
        if count is not None:
            outcomes[index] = outcome._replace(
                logprobs=_logprobs(logits[first_row:], outcome, count)
            )
        first_row += request.rows
    return outcomes


def _candidates(
    raw: torch.Tensor, request: AcceptRequest, node: int, count: int
) -> list[Candidate]:
    logits = adjust(raw, request, node)
    if failure_of(logits):
        return []
    scores = logits - logits.max()
    log_total = scores.logsumexp(0)
    if not request.params.greedy:
        scores = noisy_scores(logits, request, node) * request.params.temperature
    noisy_logprob, ids = (scores - log_total).topk(min(count, len(scores)))
    pairs = zip(ids.tolist(), noisy_logprob.tolist(), strict=True)
    return [Candidate(token_id, score) for token_id, score in pairs if score > -math.inf]


class ReferenceBackend(Backend):
    """The backend for any device. It works a row at a time, so it is slow.

    It reads only the requests' tokens and options, and none of the records that native code does.
    """

    name = "torch"

    def accept_batch(self, logits: torch.Tensor, sampling: SamplingBatch) -> Acceptance:
        return Acceptance.of(self.accept(logits, sampling.as_requests()), sampling.logprob_widths)

    def rank_batch(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> tuple[Ints, Floats]:
        check_logits(logits, len(rows), sampling.vocab_size)
        requests = sampling.as_requests()
        token_ids = np.zeros((len(rows), count), np.int64)
        scores = np.full((len(rows), count), -np.inf)
        for index, row in enumerate(rows.tolist()):
            owner = int(sampling.first_rows.searchsorted(row, side="right")) - 1
            node = row - int(sampling.first_rows[owner]) - 1
            candidates = _candidates(logits[index], requests[owner], node, count)
            for place, candidate in enumerate(candidates):
                token_ids[index, place], scores[index, place] = candidate
        return token_ids, scores

    def accept(self, logits: torch.Tensor, requests: Sequence[AcceptRequest]) -> list[Outcome]:
        sizes = [request.rows for request in requests]
        check_logits(logits, sum(sizes), logits.shape[-1])
        return _with_logprobs(
            logits, requests, list(map(walk, torch.split(logits, sizes), requests))
        )
