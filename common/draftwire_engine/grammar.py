"""Which tokens a grammar allows, through llguidance. Both services use it, so their masks agree."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

MAX_GRAMMAR_BYTES = 256 << 10
_SOURCE_LINES = re.compile(
    r"^at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|\. Enable 'coerce_one_of'.*", re.MULTILINE
)
_SPECIAL = b"\xff"  # llguidance's mark for a token that has no text


class GrammarError(Exception):
    """A grammar cannot be compiled. The message says why."""


class _Spelled(SimpleNamespace):
    """For a tokenizer whose decoder llguidance does not know: each token as it reads after a letter."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        anchor, added = (
            tokenizer.encode("a", add_special_tokens=False).ids,
            tokenizer.get_added_tokens_decoder(),
        )
        skip = len(tokenizer.decode(anchor))
        texts = tokenizer.decode_batch([[*anchor, id_] for id_ in range(size)], False)
        marks = [_SPECIAL if id_ in added and added[id_].special else b"" for id_ in range(size)]
        tokens = [mark + text[skip:].encode() for mark, text in zip(marks, texts, strict=True)]
        super().__init__(tokens=tokens, eos_token_id=eos_id, bos_token_id=None, own=tokenizer)

    def __call__(self, text: Any) -> list[int]:
        return list(self.own.encode(text, add_special_tokens=False).ids)


class Grammar:
    """A grammar's state after the committed output. Guesses are tried on copies, since a matcher
    that has failed stays so, and no guess may fail a request.
    """

    def __init__(self, matcher: LLMatcher, mask_bytes: int) -> None:
        self._matcher, self._nothing = matcher, bytes(mask_bytes)

    @property
    def error(self) -> str:
        """Without its place in the Lark text, which the caller may never have seen."""
        return " ".join(_SOURCE_LINES.sub("", self._matcher.get_error()).split())

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), len(self._nothing))

    def advance(self, token_ids: Sequence[int]) -> bool:
        return self._matcher.consume_tokens(list(token_ids))

    def after(self, token_ids: Sequence[int]) -> Grammar:
        later = self.copy()
        later.advance(token_ids)
        return later

    def mask(self) -> bytes:
        """A bit for each token. None is set once the grammar has failed."""
        mask = self._matcher.compute_bitmask()
        return self._nothing if self._matcher.is_error() else mask

    def allows(self, token_id: int) -> bool:
        return not self._matcher.is_error() and self._matcher.validate_tokens([token_id]) == 1

    def forced(self) -> int | None:
        """The next token, if the grammar leaves no choice."""
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def masks(self, guesses: Sequence[int], parents: Sequence[int]) -> dict[int, bytes]:
        """For the root, -1, and for each guess that a walk could reach."""
        states, masks = {-1: self}, {-1: self.mask()}
        for node, (token, parent) in enumerate(zip(guesses, parents, strict=True)):
            if parent in masks and masks[parent][token // 8] >> token % 8 & 1:
                states[node] = states[parent].after([token])
                masks[node] = states[node].mask()
        return masks


class GrammarCompiler:
    """One tokenizer's compiler."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Sequence[int]) -> None:
        size = max(vocabulary_size, *(id_ + 1 for id_ in tokenizer.get_vocab().values()))
        ends = [id_ for id_ in eos_ids if id_ < vocabulary_size]
        self._can_end, self._mask_bytes = bool(ends), -(-size // 8)
        try:
            self._tokens = LLTokenizer(tokenizer.to_str(), size, ends or [0])
        except ValueError:
            spelled = TokenizerWrapper(_Spelled(tokenizer, size, (ends or [0])[0]))
            self._tokens = LLTokenizer(spelled, eos_token=ends or [0])

    def bytes_of(self, token_id: int) -> bytes:
        return self._tokens.decode_bytes([token_id])

    def is_special(self, token_id: int) -> bool:
        """A grammar must name such a token by its id."""
        return self._tokens.is_special_token(token_id)

    def compile(self, lark: str) -> Grammar:
        if not self._can_end:
            raise GrammarError("the target has no EOS id to end a grammar with")
        if (size := len(lark.encode())) > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(
            self._tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits
        )
        grammar = Grammar(matcher, self._mask_bytes)
        grammar.mask()  # the first is the slowest, and shows whether anything can be said at all
        if grammar.error:
            raise GrammarError(grammar.error)
        return grammar
