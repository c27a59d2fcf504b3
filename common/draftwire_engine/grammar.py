"""Token masks for constrained decoding, from llguidance. Both services use this, so they agree."""

from __future__ import annotations

import copy
import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from draftwire_engine.grammar_trial import (
    SPECIAL_PREFIX,
    Outcome,
    TrialPool,
    Vocabulary,
    new_matcher,
)

MAX_GRAMMAR_BYTES = 256 << 10
# The parts of llguidance's errors that quote the Lark text, or advise on its options.
_SOURCE_LINES = re.compile(
    r"^at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|\. Enable 'coerce_one_of'.*", re.MULTILINE
)
# This many grammars can compile at once.
MAX_COMPILES = 4
# An agent sends the same grammar at every turn, and it is tried only the first time.
_REMEMBERED_TRIALS = 256
_TRIALS = TrialPool(MAX_COMPILES)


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
            mark = SPECIAL_PREFIX if token_id in added and added[token_id].special else b""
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
        self._num_consumed = 0
        self._min_tokens = 0
        self._stop_ids: Collection[int] = ()

    def set_min_tokens(self, min_tokens: int, stop_ids: Collection[int]) -> None:
        """Masks `stop_ids` until the output has `min_tokens`, except where nothing else may come."""
        self._min_tokens = min_tokens
        self._stop_ids = stop_ids

    @property
    def error(self) -> str:
        """Why the grammar has failed, or "". It omits the Lark text, which the user may not know."""
        return " ".join(_SOURCE_LINES.sub("", self._matcher.get_error()).split())

    def copy(self) -> Grammar:
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        return duplicate

    def advance(self, token_ids: Sequence[int]) -> bool:
        """Consumes tokens. If one is not allowed, it returns False and the grammar has failed."""
        self._num_consumed += len(token_ids)
        return self._matcher.consume_tokens(list(token_ids))

    def after(self, token_ids: Sequence[int]) -> Grammar:
        """Returns a copy that has consumed `token_ids`."""
        later = self.copy()
        later.advance(token_ids)
        return later

    def mask(self) -> bytes:
        """Returns a bit for each token, set if it may come next. A failed grammar allows no token."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            return self._empty_mask
        if self._num_consumed >= self._min_tokens:
            return mask
        without_stops = bytearray(mask)
        for token_id in self._stop_ids:
            if token_id < 8 * len(mask):
                without_stops[token_id // 8] &= ~(1 << token_id % 8)
        return bytes(without_stops) if without_stops.count(0) < len(mask) else mask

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
        special_ids = filter(self.is_special, tokenizer.get_added_tokens_decoder())
        special_tokens = tuple((token_id, self.bytes_of(token_id)) for token_id in special_ids)
        self._vocabulary = Vocabulary(size, end_ids[0], special_tokens)
        # The latest trials that stayed within their limits, by the digest of their grammars.
        self._outcomes: OrderedDict[bytes, Outcome] = OrderedDict()
        self._lock = threading.Lock()

    def bytes_of(self, token_id: int) -> bytes:
        return self._tokens.decode_bytes([token_id])

    def is_special(self, token_id: int) -> bool:
        """Says whether the token has no text, so that a grammar must name it by its id."""
        return self._tokens.is_special_token(token_id)

    def can_compile(self, grammars: Sequence[str]) -> Sequence[bool]:
        """Tries grammars in another process. Raises `GrammarError` if together they pass a limit."""
        size = sum(len(lark.encode()) for lark in grammars)
        if size > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
        key = hashlib.sha256(repr(list(grammars)).encode()).digest()
        outcome = self._outcomes.get(key) or _TRIALS.run(self._vocabulary, grammars)
        if outcome.excess:
            raise GrammarError(outcome.excess)
        with self._lock:
            self._outcomes[key] = outcome
            self._outcomes.move_to_end(key)
            if len(self._outcomes) > _REMEMBERED_TRIALS:
                self._outcomes.popitem(last=False)
        return outcome.compiled

    def compile(self, lark: str) -> Grammar:
        """Returns the grammar in its first state, or raises `GrammarError`. It can be slow."""
        if not self._can_end:
            raise GrammarError("the target has no EOS id to end a grammar with")
        # Once the trial has survived it, the grammar is safe to compile here, if only for its error.
        self.can_compile([lark])
        grammar = Grammar(new_matcher(self._tokens, lark), self._mask_bytes)
        if grammar.error:
            raise GrammarError(grammar.error)
        return grammar
