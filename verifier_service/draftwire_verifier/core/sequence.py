"""One generation's state in the verifier: its tokens, its window, and its wait."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from draftwire_speculation.tree import Tree

from draftwire.errors import RequestError
from draftwire.v1 import options_pb2
from draftwire.v1.verifier_pb2 import Verdict
from draftwire_accept import SamplingParams
from draftwire_engine.cache.blocks import BlockTable
from draftwire_engine.grammar import Grammar


@dataclass(frozen=True)
class Hint:
    """A checked window."""

    position: int
    tree: Tree
    max_wait: float | None = None
    id: int = 0
    arrived: float = 0.0


class Paused:
    """The request has left the engine until its verdicts have been read."""


Delivery = Verdict | Paused | RequestError


@dataclass(eq=False)
class Request:
    settings: SamplingParams
    token_ids: list[int]  # the prompt, then the committed output
    prompt_length: int
    max_length: int
    ending_ids: frozenset[int]
    deliver: Callable[[Delivery], object]
    node_limit: int | None = None  # None is automatic
    grammar: Grammar | None = None  # after the committed output
    max_wait: float = 0.0
    table: BlockTable = field(default_factory=BlockTable)

    window: Tree = field(default_factory=Tree)  # rooted at the end of token_ids
    newest_hint: Hint | None = None
    late: bool = False
    waiting: bool = False
    answer_seconds: float = 0.0  # how long its last wait for a window was
    last_commit: float = 0.0  # or its arrival
    admitted_at: float | None = None
    passes: int = 0
    verdicts_written: int = 0  # counted by its stream
    cached_tokens: int | None = None
    preemptions: int = 0

    @property
    def uncomputed(self) -> int:
        """1 while decoding: the last committed token has not been through the model."""
        return len(self.token_ids) - self.table.computed

    @property
    def finish_reason(self) -> options_pb2.FinishReason.ValueType:
        if len(self.token_ids) > self.prompt_length and self.token_ids[-1] in self.ending_ids:
            return options_pb2.FINISH_REASON_STOP
        if len(self.token_ids) >= self.max_length:
            return options_pb2.FINISH_REASON_LENGTH
        return options_pb2.FINISH_REASON_UNSPECIFIED

    def wait_left(self, now: float) -> float:
        return max(0.0, self.last_commit + self.max_wait - now) if self.waiting else 0.0

    def offer(self, hint: Hint) -> None:
        """Replaces the window. A usable one, or an empty one at the current position, ends a wait."""
        committed_since = self.token_ids[hint.position :]
        self.window = hint.tree.follow(committed_since)
        self.newest_hint = hint
        self.late |= bool(committed_since and hint.tree)
        if hint.max_wait is not None:
            self.max_wait = hint.max_wait
        if self.waiting and (self.window or not committed_since):
            self.waiting, self.answer_seconds = False, hint.arrived - self.last_commit

    def commit(self, token_ids: Sequence[int], now: float) -> int:
        """Appends tokens until one ends the request, and returns how many it took.

        This is the only place where output grows: verdicts and usage are read from its result.
        """
        start = len(self.token_ids)
        if self.waiting and self.max_wait:  # no window came
            self.answer_seconds = math.inf
        for token in token_ids:
            self.token_ids.append(token)
            if self.finish_reason:
                break
        if self.grammar:
            self.grammar.advance(self.token_ids[start:])
        self.window = self.window.follow(self.token_ids[start:])
        self.waiting = not self.window and self.node_limit != 0
        self.last_commit = now
        self.passes += 1
        return len(self.token_ids) - start
