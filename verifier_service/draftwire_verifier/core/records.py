"""The messages that go into the engine core and come out of it.

They are plain data that can be pickled, since the core runs in a process of its own. `Windows` and
`Verdicts`, which drafters use too, are in `draftwire_speculation.windows`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from draftwire_accept import SamplingParams
from draftwire_accept.ragged import Floats, Ints
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.token_rules import ThinkingBudget, TokenIds


@dataclass(frozen=True)
class NewRequest:
    """A generation whose options have been checked."""

    request_id: int
    token_ids: list[int]  # the prompt, then any output that is being resumed
    prompt_length: int
    max_length: int  # of prompt and output together
    sampling_params: SamplingParams
    ending_ids: frozenset[int] = frozenset()  # EOS and stop ids
    max_draft_tokens: int | None = None  # None leaves the window's size to the cost model
    max_wait: float = 0.0  # seconds to wait for a window before decoding without one
    cache_salt: str = ""
    separate_hardware: bool = False  # its drafter can compute while the target does
    grammar_min_tokens: int = 0  # with a grammar, its masks apply min_tokens
    bad_words: tuple[TokenIds, ...] = ()
    thinking_budget: ThinkingBudget | None = None
    priority: int = 0  # a lower value is more urgent
    prompt_logprobs: int | None = None  # the alternatives for each prompt token; None scores none
    prompt_logprobs_from: int = 1  # the first position to score; the first token has no logprob


class FinishReason(enum.IntEnum):
    """The values are those of `draftwire.v1.FinishReason`."""

    NONE = 0
    STOP = 1
    LENGTH = 2


class FailureCause(enum.Enum):
    PASS_FAILED = enum.auto()
    LOGITS_NOT_FINITE = enum.auto()
    NO_TOKEN_ALLOWED = enum.auto()
    ONLY_BAD_WORDS_ALLOWED = enum.auto()
    GRAMMAR_ENDS_EARLY = enum.auto()
    GRAMMAR_TOO_COMPLEX = enum.auto()


class Failure(NamedTuple):
    request_id: int
    cause: FailureCause
    detail: str = ""


class Admission(NamedTuple):
    """A request has left the queue."""

    request_id: int
    at: float  # on the monotonic clock, which the processes of one host share
    cached_tokens: int


class PromptLogprobs(NamedTuple):
    """The logprobs of consecutive tokens of a prompt. Each row has the token, then its alternatives."""

    request_id: int
    position: int  # of the first token
    token_ids: Ints  # [tokens, 1 + alternatives]
    values: Floats  # [tokens, 1 + alternatives]
    ranks: Ints  # [tokens], 1 for the likeliest token


@dataclass
class StepOutput:
    """All that has happened since the last output. Its parts apply in the order of the fields."""

    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    verdicts: Verdicts | None = None
    failures: list[Failure] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)  # request ids, back in the queue
    admitted: list[Admission] = field(default_factory=list)
    prefill_tokens: int = 0  # computed, whether or not their prompts are done
    cache_usage: float = 0.0
    cost_model: CostModel | None = None
