"""Turns ids into text one token at a time, so the result never depends on how passes grouped them."""

from __future__ import annotations

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
# An unfinished UTF-8 character decodes to at most this many replacement characters.
_LONGEST_PARTIAL = 3
# Pending ids are decoded again for each token, so a long run of invalid bytes would be quadratic.
_MAX_PENDING = 16


class TokenTexts:
    """Decodes ids for all the replies of one model, and remembers the text of single tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # The text of each token seen so far that ends on a whole character.
        self.whole: dict[int, str] = {}
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so ids are decoded behind a letter.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(self._anchor + token_ids, skip_special_tokens=True)
        text = text[self._anchor_length :]
        if len(token_ids) == 1 and not text.endswith(_REPLACEMENT):
            self.whole[token_ids[0]] = text
        return text


class Detokenizer:
    """An incremental detokenizer, which holds back a character until all its bytes have come.

    Text that was returned never changes. Most tokens cost one look-up in a dictionary.
    """

    def __init__(self, token_texts: TokenTexts) -> None:
        self._token_texts = token_texts
        # The ids since the text last ended on a whole character.
        self._pending: list[int] = []
        # How many characters of their text have been returned.
        self._returned = 0

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes."""
        if not self._pending and (known := self._token_texts.whole.get(token_id)) is not None:
            return known
        self._pending.append(token_id)
        text = self._token_texts.decode(self._pending)
        held = min(len(text) - len(text.rstrip(_REPLACEMENT)), _LONGEST_PARTIAL)
        new_text = text[self._returned : len(text) - held]
        self._returned += len(new_text)
        if not held:
            self._clear_pending()
        elif len(self._pending) > _MAX_PENDING:
            unreturned = len(text) - self._returned
            del self._pending[: _MAX_PENDING // 2]
            self._returned = max(0, len(self._token_texts.decode(self._pending)) - unreturned)
        return new_text

    def flush(self) -> str:
        """Returns what was held back, now that nothing will complete it."""
        rest = self._token_texts.decode(self._pending)[self._returned :]
        self._clear_pending()
        return rest

    def _clear_pending(self) -> None:
        self._pending = []
        self._returned = 0
