"""One generation as the drafter sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from draftwire.v1.verifier_pb2 import Outlook, Window
from draftwire_accept import SamplingParams
from draftwire_draft.drafting.policy import SURE_GUESS
from draftwire_engine.cache.blocks import BlockTable
from draftwire_speculation.guess_tree import Guess, GuessTree


class Offer(NamedTuple):
    window: Window
    seconds: float  # spent on drafting since the last offer


@dataclass(eq=False)
class Stream:
    settings: SamplingParams
    token_ids: list[int]  # the prompt, then the committed output
    prompt_length: int
    max_length: int
    node_limit: int | None  # None is automatic
    tree: GuessTree
    table: BlockTable
    outlook: Outlook
    max_wait: float  # as the verifier last heard it
    send: Callable[[Offer | None], object]  # None says that drafting failed
    vocabulary_size: int
    model_fits: bool  # the draft model's tokenizer is the target's
    competes: bool  # the draft model shares its verifier's hardware

    cached_guesses: list[Guess] = field(default_factory=list)  # in the slots after the trunk
    started: bool = False  # its first token has come
    due: bool = False  # the verifier has no usable node
    uses_model: bool = False
    probe_rounds: int = 0
    verifying: list[Guess] = field(
        default_factory=list
    )  # what the running pass is expected to take
    offered: list[Guess] = field(default_factory=list)  # the newest window
    ahead_until: float = 0.0
    in_flight_until: float = 0.0  # its verdict is expected by then
    sent_at: dict[int, float] = field(default_factory=dict)  # by window id, until it is echoed
    windows_sent: int = 0
    unreported_seconds: float = 0.0

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.table.computed

    @property
    def copying(self) -> bool:
        """The lookup alone is nearly sure of what comes next, so the model need not keep up."""
        root = self.tree.root
        return not root.expanded and any(
            guess.chance > SURE_GUESS for guess in root.children.values()
        )
