"""Remembers the latest grammars, so that a request's choices do not each write the same one."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence

from draftwire.v1.generation_pb2 import Structure
from draftwire_draft.text.chat import structure as writing
from draftwire_draft.text.chat.structure import ReplyFormat
from draftwire_draft.text.chat.tools import Tools

_NUM_KEPT = 16
# A larger grammar is about to be refused, so it is not worth its memory.
_MAX_KEPT_CHARACTERS = 1 << 20


class RecentGrammars:
    """A cache around `structure.grammar_for`, for one target. Threads may share it."""

    def __init__(self) -> None:
        # Each digest has a list, which is empty until its grammar has been written.
        self._entry_for: Callable[[bytes], list[str]] = functools.lru_cache(_NUM_KEPT)(lambda _: [])

    def grammar_for(
        self,
        structure: Structure,
        tools: Tools,
        form: ReplyFormat,
        can_compile: Callable[[Sequence[str]], Sequence[bool]],
    ) -> str:
        # Most requests leave the reply free, and would only push real grammars out.
        if not (structure.ByteSize() or tools.specifications):
            return writing.grammar_for(structure, tools, form, can_compile)
        inputs = repr((structure.SerializeToString(), tools, form))
        entry = self._entry_for(hashlib.sha256(inputs.encode()).digest())
        if entry:
            return entry[0]
        grammar = writing.grammar_for(structure, tools, form, can_compile)
        if len(grammar) <= _MAX_KEPT_CHARACTERS:
            entry.append(grammar)
        return grammar
