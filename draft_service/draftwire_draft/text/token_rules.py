"""Turns a request's bad words and thinking budget into token ids, since the verifier sees no text."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.verifier_pb2 import ThinkingBudget, TokenSequence
from draftwire_draft.text.chat.reasoning import Markers, Thinking
from draftwire_serving import options

# Each word gives up to two sequences.
MAX_BAD_WORDS = options.MAX_BAD_SEQUENCES // 2
_MAX_WORD_LENGTH = 256


def bad_word_sequences(tokenizer: Tokenizer, words: Sequence[str]) -> list[TokenSequence]:
    """Returns each word's tokens as it is written at the start of a text, and after a space."""
    options.check_count("bad_words", len(words), MAX_BAD_WORDS)
    texts: list[str] = []
    for word in words:
        if not 0 < len(word) <= _MAX_WORD_LENGTH:
            problem = f"each must have 1 to {_MAX_WORD_LENGTH} characters"
            raise InvalidFieldError("bad_words", problem)
        bare = word.lstrip(" ")
        # A word of spaces has only the one form.
        texts += (bare, f" {bare}") if bare else (word,)
    # Unlike `encode`, the batch call releases the GIL.
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False) if texts else ()
    sequences = dict.fromkeys(tuple(encoding.ids) for encoding in encodings)
    return [TokenSequence(token_ids=token_ids) for token_ids in sequences]


def thinking_budget(
    tokenizer: Tokenizer, request: GenerateRequest, thinking: Thinking, markers: Markers
) -> ThinkingBudget | None:
    """Returns the request's budget, or None if it has none or the reply can have no reasoning."""
    if not request.HasField("thinking_token_budget"):
        return None
    options.check_range("thinking_token_budget", request.thinking_token_budget, 0, options.MAX_INT)
    if not request.HasField("chat"):
        raise InvalidFieldError("thinking_token_budget", "only a chat's reply has reasoning")
    if thinking == Thinking.NO:
        return None
    open_ids, close_ids = (tokenizer.encode(text, add_special_tokens=False).ids for text in markers)
    # Ordinary text can be tokenized in many ways, so the verifier could miss the reasoning's end.
    if close_ids[-1] not in tokenizer.get_added_tokens_decoder():
        problem = f"this model's tokenizer has no token for {markers.close}"
        raise InvalidFieldError("thinking_token_budget", problem)
    return ThinkingBudget(
        max_tokens=request.thinking_token_budget,
        open_token_ids=open_ids if thinking == Thinking.MAYBE else (),
        close_token_ids=close_ids,
    )
