"""Tokenizes a caller's text in bounded memory. A tokenizer needs up to 200 bytes for each of a text's."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from tokenizers import Tokenizer

from draftwire_serving import options

# A text of up to this many bytes is simply tokenized. A longer one is first counted, piece by piece.
_SHORT_TEXT_BYTES = 128 << 10
_PIECE_CHARACTERS = _SHORT_TEXT_BYTES // 4
# A cut between pieces can split a long token into several, but never into this many.
_TOKENS_ADDED_BY_A_CUT = 64
# A text that is only to be tokenized may pass the context, up to this length. A token takes 250 bytes.
MAX_TOKENS_PAST_CONTEXT = 1 << 18


class Overflow(enum.Enum):
    """What is done with a prompt that is far longer than the context."""

    REFUSE = enum.auto()
    KEEP_ENDING = enum.auto()  # at least as many of its last tokens as the context holds
    KEEP_ALL = enum.auto()  # unless it has more than `MAX_TOKENS_PAST_CONTEXT` too


def disable_word_cache(tokenizer: Tokenizer) -> None:
    """Stops a tokenizer from remembering words, which saves little time.

    Each thread would keep a cache of its own, and they fill over many thousands of requests, to 4 MB each.
    """
    if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
        resize_cache(0)


def _ids_of(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, so a long prompt stalls no other stream.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _ids_of_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield _ids_of(tokenizer, text[start : start + _PIECE_CHARACTERS])


def _ending_of(tokenizer: Tokenizer, text: str, num_tokens: int) -> str:
    """Returns an ending of the text that has more than `num_tokens`, or else the whole text."""
    fewest_tokens = 0
    for start in reversed(range(0, len(text), _PIECE_CHARACTERS)):
        piece = text[start : start + _PIECE_CHARACTERS]
        fewest_tokens += len(_ids_of(tokenizer, piece)) - _TOKENS_ADDED_BY_A_CUT
        if fewest_tokens > num_tokens:
            return text[start:]
    return text


def _refuse_past(
    limit: int, tokenizer: Tokenizer, field: str, text: str, context_length: int
) -> None:
    """Counts a text piece by piece, and raises as soon as it surely has more than `limit` tokens."""
    fewest_tokens = 0
    for ids in _ids_of_pieces(tokenizer, text):
        fewest_tokens += len(ids) - _TOKENS_ADDED_BY_A_CUT
        if fewest_tokens > limit:
            problem = f"the prompt has more than {limit} tokens"
            raise options.context_exceeded(field, problem, context_length)


def prompt_ids(
    tokenizer: Tokenizer,
    field: str,
    text: str,
    context_length: int,
    overflow: Overflow = Overflow.REFUSE,
) -> list[int]:
    """Tokenizes a prompt. One that is far past the context is refused or cut before most of it is read."""
    # The first check spares the copy that the second makes.
    options.check_prompt_size(field, len(text), context_length)
    size = len(text.encode())
    options.check_prompt_size(field, size, context_length)
    if size > _SHORT_TEXT_BYTES and overflow == Overflow.KEEP_ENDING:
        text = _ending_of(tokenizer, text, context_length)
    if size > _SHORT_TEXT_BYTES and overflow == Overflow.REFUSE:
        _refuse_past(context_length, tokenizer, field, text, context_length)
    longest_kept = max(context_length, MAX_TOKENS_PAST_CONTEXT)
    if size > longest_kept and overflow == Overflow.KEEP_ALL:
        _refuse_past(longest_kept, tokenizer, field, text, context_length)
    return _ids_of(tokenizer, text)


def prediction_ids(tokenizer: Tokenizer, text: str, context_length: int) -> list[int]:
    """Tokenizes as much of a prediction as the context could hold. A bad cut costs only a guess."""
    token_ids: list[int] = []
    size = 0
    max_size = options.max_prompt_bytes(context_length)
    for start in range(0, len(text), _PIECE_CHARACTERS):
        if len(token_ids) >= context_length or size >= max_size:
            break
        piece = text[start : start + _PIECE_CHARACTERS]
        size += len(piece.encode())
        token_ids += _ids_of(tokenizer, piece)
    return token_ids[:context_length]
