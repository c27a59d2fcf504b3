"""Turns a request's prompt into ids, with the target's tokenizer and chat template."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenizers import AddedToken, Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.options import check_count
from draftwire.v1.generation_pb2 import ChatMessage, GenerateRequest

MAX_MESSAGES = 4096
_ROLE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SAMPLE_CHATS = (
    "user",
    "user assistant user",
    "system user",
    "developer user",
    "user assistant tool",
)


def _alternatives(texts: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _ids_of(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Unlike `encode`, the batch call releases the GIL, so a long prompt stalls no other stream."""
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class ControlTokens:
    """Tokenizes a rendered chat so that only the template can write a control token.

    The template's control tokens are renamed to secret aliases, and a copy of the tokenizer knows
    them by those alone. Everything else about it is the same, spaces and merges included.
    """

    def __init__(self, tokenizer: Tokenizer, control_ids: set[int]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._ids = {added[token_id].content: token_id for token_id in control_ids}
        self._spellings = _alternatives(list(self._ids))
        self._secret = secrets.token_hex(12)

        description = json.loads(tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] |= token["id"] in control_ids
        self._copy = Tokenizer.from_str(json.dumps(description))
        self._copy.encode_special_tokens = True  # as plain text
        self._copy.add_tokens(
            [
                AddedToken(
                    self._alias(token_id), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for token_id, t in added.items()
                if token_id in control_ids
            ]
        )
        self._real_ids = {self._copy.token_to_id(self._alias(id_)): id_ for id_ in control_ids}
        model = description["model"]
        self._forbidden = control_ids - {model.get("unk_id"), self._ids.get(model.get("unk_token"))}

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}:{token_id}>"

    def appear_in(self, text: str) -> bool:
        if self._spellings.search(text):
            return True
        # Normalisation can turn another spelling into a control token.
        return not self._forbidden.isdisjoint(_ids_of(self._tokenizer, text))

    def hide(self, text: str) -> str:
        """Breaks up control spellings in a message, until `encode` mends them."""
        while self._spellings.search(text):  # spellings can overlap
            text = self._spellings.sub(
                lambda match: f"{match[0][:-1]}\0{self._secret}{ord(match[0][-1])}\0", text
            )
        return text

    def encode(self, rendered: str) -> list[int]:
        aliased = self._spellings.sub(lambda match: self._alias(self._ids[match[0]]), rendered)
        text = re.sub(f"\0{self._secret}([0-9]+)\0", lambda match: chr(int(match[1])), aliased)
        ids = []
        for token_id in _ids_of(self._copy, text):
            if token_id in self._forbidden:  # a Unigram model has it as an ordinary piece too
                pieces = (
                    self._copy.model.tokenize(char)
                    for char in str(self._copy.id_to_token(token_id))
                )
                ids += [
                    token.id
                    for piece in pieces
                    for token in piece
                    if token.id not in self._forbidden
                ]
            else:
                ids.append(self._real_ids.get(token_id, token_id))
        return ids


class PromptEncoder:
    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._max_characters = context_length * max(map(len, tokenizer.get_vocab()))
        self._controls = (
            ControlTokens(self._backend, self._control_ids()) if tokenizer.chat_template else None
        )

    def _control_ids(self) -> set[int]:
        """The special tokens, and turn markers that the checkpoint did not flag as special."""
        sample = ""
        for roles in _SAMPLE_CHATS:
            with suppress(InvalidFieldError):  # a template need not take every role
                turns = [{"role": role, "content": "a"} for role in roles.split()]
                sample += self._render(turns, add_generation_prompt=False)
        return {
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in sample)
        }

    def encode(self, request: GenerateRequest) -> tuple[str, list[int]]:
        """The name of the prompt's field, and its ids."""
        if request.resume.prompt_token_ids:
            return "resume.prompt_token_ids", list(request.resume.prompt_token_ids)
        match request.WhichOneof("prompt"):
            case "tokens":
                return "tokens.ids", list(request.tokens.ids)
            case "text":
                self._check_length("text", len(request.text))
                return "text", _ids_of(self._backend, request.text, add_special_tokens=True)
            case "chat":
                return "chat.messages", self._encode_chat(request.chat.messages)
        raise InvalidFieldError("prompt", "set one of text, chat and tokens")

    def _check_length(self, field: str, characters: int) -> None:
        if characters > self._max_characters:
            raise InvalidFieldError(
                field, f"{characters} characters cannot fit in the model's context"
            )

    def _render(self, turns: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can raise anything
            raise InvalidFieldError(
                "chat.messages", f"the chat template refused them: {error}"
            ) from error
        return rendered

    def _encode_chat(self, messages: Sequence[ChatMessage]) -> list[int]:
        if self._controls is None:
            raise InvalidFieldError("chat", "the target has no chat template; send text or tokens")
        if not messages:
            raise InvalidFieldError("chat.messages", "there must be at least one")
        check_count("chat.messages", len(messages), MAX_MESSAGES)
        self._check_length("chat.messages", sum(len(m.role) + len(m.content) for m in messages))
        for index, message in enumerate(messages):
            if not _ROLE.fullmatch(message.role):
                raise InvalidFieldError(
                    f"chat.messages[{index}].role", "must be a word, such as user"
                )

        turns = [{"role": message.role, "content": message.content} for message in messages]
        if not any(self._controls.appear_in(text) for turn in turns for text in turn.values()):
            return _ids_of(self._backend, self._render(turns))
        hidden = [{key: self._controls.hide(text) for key, text in turn.items()} for turn in turns]
        return self._controls.encode(self._render(hidden))
