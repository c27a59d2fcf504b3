"""Log-probabilities in the three shapes that the OpenAI API and vLLM give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from draftwire_draft.text.records import Logprob

Json = dict[str, Any]
# JSON has no infinity, so an impossible token gets this, as it does at OpenAI.
_LOWEST_LOGPROB = -9999.0


def _token_text(entry: Logprob) -> str:
    """Returns a token's text. Part of a character is spelled as at OpenAI, so that no two collide."""
    try:
        return entry.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.text)


def _characters_begun(token: bytes) -> int:
    """Counts the bytes that do not continue a UTF-8 character."""
    return sum(byte & 0xC0 != 0x80 for byte in token)


def _logprob(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _chat_entry(entry: Logprob) -> Json:
    return {"token": _token_text(entry), "logprob": _logprob(entry), "bytes": list(entry.text)}


def chat_logprobs(entries: Sequence[Logprob]) -> Json:
    """Returns the `logprobs` of a chat's choice."""
    content = [
        _chat_entry(entry) | {"top_logprobs": list(map(_chat_entry, entry.top))}
        for entry in entries
    ]
    return {"content": content}


class CompletionLogprobs:
    """Writes the `logprobs` of one choice of a text completion, whole or chunk by chunk."""

    def __init__(self, num_top: int) -> None:
        self.echoed_text = ""
        self._num_top = num_top
        self._offset = 0
        self._is_in_prompt = True

    def write(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": list(map(_token_text, entries)),
            "token_logprobs": [
                None if entry.opens_prompt else _logprob(entry) for entry in entries
            ],
            "top_logprobs": list(map(self._likeliest, entries)),
            "text_offset": list(map(self._next_offset, entries)),
        }

    def _likeliest(self, entry: Logprob) -> Json | None:
        if entry.opens_prompt:
            return None
        # If two tokens have the same text, the likelier one is kept.
        likeliest: Json = {}
        for top in entry.top[: self._num_top]:
            likeliest.setdefault(_token_text(top), _logprob(top))
        return likeliest | {_token_text(entry): _logprob(entry)}

    def _next_offset(self, entry: Logprob) -> int:
        """Returns where a token begins in the choice's text, and moves past it."""
        if self._is_in_prompt and entry.rank is None:
            self._is_in_prompt = False
            self._offset = len(self.echoed_text)
        offset = self._offset
        # A tokenizer may put a token of its own first, which is not in the text.
        if not entry.opens_prompt or self.echoed_text.encode().startswith(entry.text):
            self._offset += _characters_begun(entry.text)
        return offset


def ranked_logprobs(entries: Sequence[Logprob], num_top: int) -> list[Json | None]:
    """Returns vLLM's `prompt_logprobs`: for each token, itself and then its alternatives, by id."""
    return [None if entry.opens_prompt else _by_token_id(entry, num_top) for entry in entries]


def _by_token_id(entry: Logprob, num_top: int) -> Json:
    ranked = [(entry.rank, entry), *enumerate(entry.top[:num_top], 1)]
    return {
        str(token.token_id): {
            "logprob": _logprob(token),
            "rank": rank,
            "decoded_token": _token_text(token),
        }
        for rank, token in ranked
    }
