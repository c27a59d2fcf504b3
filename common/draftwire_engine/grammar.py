"""Token masks for constrained decoding, from llguidance. Both services use this, so they agree."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

MAX_GRAMMAR_BYTES = 256 << 10
# The parts of llguidance's errors that quote the Lark text, or advise on its options.
_SOURCE_LINES = re.compile(
    r"^at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|\. Enable 'coerce_one_of'.*", re.MULTILINE
)
# llguidance takes a token whose bytes begin with this for a special token, which has no text.
_SPECIAL = b"\xff"


class GrammarError(Exception):
    """A grammar cannot be compiled. The message says why."""


class _DecodedVocabulary:
    """A tokenizer in the form that `TokenizerWrapper` takes, for decoders unknown to llguidance.

    Each token is decoded after a letter, because some decoders drop the space that starts a text.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_id
        self.bos_token_id = None
        self.tokens: list[bytes] = []
        letter_ids = self("a")
        letter_length = len(tokenizer.decode(letter_ids))
        added = tokenizer.get_added_tokens_decoder()
        pairs = [[*letter_ids, token_id] for token_id in range(size)]
        for token_id, text in enumerate(tokenizer.decode_batch(pairs, skip_special_tokens=False)):
            mark = _SPECIAL if token_id in added and added[token_id].special else b""
            self.tokens.append(mark + text[letter_length:].encode())

    def __call__(self, text: Any) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def _is_allowed(mask: bytes, token_id: int) -> bool:
    return bool((mask[token_id // 8] >> (token_id % 8)) & 1)


class Grammar:
    """A grammar's state after the committed output.

    Guesses are tried on copies: a matcher that has failed stays failed, and a wrong guess must
    never fail a request.
    """

    def __init__(self, matcher: LLMatcher, mask_bytes: int) -> None:
        self._matcher = matcher
        self._empty_mask = bytes(mask_bytes)

    @property
    def error(self) -> str:
        """Why the grammar has failed, or "". It omits the Lark text, which the user may not know."""
        return " ".join(_SOURCE_LINES.sub("", self._matcher.get_error()).split())

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), len(self._empty_mask))

    def advance(self, token_ids: Sequence[int]) -> bool:
        """Consumes tokens. If one is not allowed, it returns False and the grammar has failed."""
        return self._matcher.consume_tokens(list(token_ids))

    def after(self, token_ids: Sequence[int]) -> Grammar:
        """Returns a copy that has consumed `token_ids`."""
        later = self.copy()
        later.advance(token_ids)
        return later

    def mask(self) -> bytes:
        """Returns a bit for each token, set if it may come next. A failed grammar allows no token."""
        mask = self._matcher.compute_bitmask()
        return self._empty_mask if self._matcher.is_error() else mask

    def allows(self, token_id: int) -> bool:
        return not self._matcher.is_error() and self._matcher.validate_tokens([token_id]) == 1

    def forced(self) -> int | None:
        """Returns the next token, if the grammar leaves no choice."""
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def masks(self, guesses: Sequence[int], parents: Sequence[int]) -> dict[int, bytes]:
        """Returns the mask after the root, -1, and after each guess that the grammar allows."""
        states = {-1: self}
        masks = {-1: self.mask()}
        for node, (token, parent) in enumerate(zip(guesses, parents, strict=True)):
            if parent in masks and _is_allowed(masks[parent], token):
                states[node] = states[parent].after([token])
                masks[node] = states[node].mask()
        return masks


class GrammarCompiler:
    """Compiles Lark grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Sequence[int]) -> None:
        size = max(vocabulary_size, *(id_ + 1 for id_ in tokenizer.get_vocab().values()))
        usable_eos_ids = [id_ for id_ in eos_ids if id_ < vocabulary_size]
        self._can_end = bool(usable_eos_ids)
        self._mask_bytes = -(-size // 8)
        # llguidance needs an EOS id even if no grammar will ever be compiled.
        end_ids = usable_eos_ids or [0]
        try:
            self._tokens = LLTokenizer(tokenizer.to_str(), size, end_ids)
        except ValueError:
            decoded = TokenizerWrapper(_DecodedVocabulary(tokenizer, size, end_ids[0]))
            self._tokens = LLTokenizer(decoded, eos_token=end_ids)

    def bytes_of(self, token_id: int) -> bytes:
        return self._tokens.decode_bytes([token_id])

    def is_special(self, token_id: int) -> bool:
        """Says whether the token has no text, so that a grammar must name it by its id."""
        return self._tokens.is_special_token(token_id)

    def compile(self, lark: str) -> Grammar:
        """Returns the grammar in its first state, or raises `GrammarError`. It can be slow."""
        if not self._can_end:
            raise GrammarError("the target has no EOS id to end a grammar with")
        size = len(lark.encode())
        if size > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(
            self._tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits
        )
        grammar = Grammar(matcher, self._mask_bytes)
        # The first mask is the slowest, and shows whether the grammar allows any text at all.
        grammar.mask()
        if grammar.error:
            raise GrammarError(grammar.error)
        return grammar
