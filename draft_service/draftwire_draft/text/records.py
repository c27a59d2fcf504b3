"""What goes into a transcript and what comes out. They are plain records, since every pass makes some."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart, ToolCall

Scores = Sequence[tuple[int, float]]
"""A committed token's id and logprob, and then those of its alternatives."""


class Commit(NamedTuple):
    """What one pass of the target committed to one generation."""

    token_ids: Sequence[int] = ()
    num_accepted: int = 0  # how many of them, from the front, were guesses
    num_verified: int = 0
    finish_reason: int = 0
    cached_tokens: int = 0
    seconds_before_pass: float = 0.0
    pass_seconds: float = 0.0
    logprobs: Sequence[Scores] = ()  # one for each token, if the request asked for them
    # A `Source` for each verified guess, and for each accepted one. An older verifier gives none.
    verified_sources: bytes = b""
    accepted_sources: bytes = b""


class Logprob(NamedTuple):
    """A token with its log-probability and, if it was committed, its likeliest alternatives."""

    token_id: int
    logprob: float
    text: bytes
    top: Sequence[Logprob] = ()
    rank: int | None = None  # only for a token of the prompt; the likeliest has 1

    @property
    def opens_prompt(self) -> bool:
        """Nothing predicts a prompt's first token, so its logprob means nothing."""
        return self.rank == 0


@dataclass(slots=True)
class Response:
    """A piece of a reply, for either API to encode. The fields are those of `GenerateResponse`."""

    start: GenerationStart | None = None
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprob] = ()
    tool_calls: list[ToolCall] = field(default_factory=list)
    passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_text_bytes: int = 0
    finish: GenerationFinish | None = None
