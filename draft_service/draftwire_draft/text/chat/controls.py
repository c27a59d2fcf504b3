"""Keeps a message's text from writing the tokens that delimit turns."""

from __future__ import annotations

import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Sequence

from tokenizers import AddedToken, Tokenizer

from draftwire_draft.text.tokenizing import disable_word_cache


def _any_of(texts: Collection[str]) -> str:
    """Returns a pattern for the longest of `texts` that matches.

    It is a trie, since a flat list would try each of thousands of tokens at every "<" of a prompt.
    """
    branches = []
    for _, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        members = list(group)
        prefix = os.path.commonprefix(members)  # noqa: RUF071  these are not paths
        branches.append(re.escape(prefix) + _any_of([text[len(prefix) :] for text in members]))
    if "" in texts:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


class ControlTokens:
    """Tokenizes a rendered chat so that only the template can write a control token.

    The template's control tokens are renamed to secret aliases, and a copy of the tokenizer knows
    them by those alone. Everything else about it is the same, spaces and merges included.
    """

    def __init__(self, tokenizer: Tokenizer, control_ids: set[int]) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._ids = {added[token_id].content: token_id for token_id in control_ids}
        self._spellings = re.compile(_any_of(self._ids))
        self._secret = secrets.token_hex(12)

        description = json.loads(tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] |= token["id"] in control_ids
        self._copy = Tokenizer.from_str(json.dumps(description))
        disable_word_cache(self._copy)
        # Despite its name, this makes it encode the spelling of a special token as plain text.
        self._copy.encode_special_tokens = True
        aliases = [
            AddedToken(
                self._alias(token_id),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in added.items()
            if token_id in control_ids
        ]
        self._copy.add_tokens(aliases)
        self._real_ids = {
            self._copy.token_to_id(self._alias(token_id)): token_id for token_id in control_ids
        }
        # Ordinary text may give the unknown token, but no other control token.
        model = description["model"]
        self._forbidden = control_ids - {model.get("unk_id"), self._ids.get(model.get("unk_token"))}

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}:{token_id}>"

    def are_spelled_in(self, text: str) -> bool:
        return bool(self._spellings.search(text))

    def are_all_spelled(self, token_ids: Sequence[int], text: str) -> bool:
        """Returns whether the control tokens among the ids of `text` are those that it spells.

        Normalisation can turn another spelling into a control token.
        """
        spelled = (self._ids[spelling] for spelling in self._spellings.findall(text))
        is_control = self._forbidden.__contains__
        return list(filter(is_control, token_ids)) == list(filter(is_control, spelled))

    def hide(self, text: str) -> str:
        """Breaks up the spellings of control tokens in a message, until `encode` restores them.

        The broken form passes unchanged through a template's `tojson`.
        """
        # Spellings can overlap, so one substitution may not be enough.
        while self._spellings.search(text):
            text = self._spellings.sub(
                lambda match: f"{match[0][:-1]}{self._secret}_{ord(match[0][-1])}_", text
            )
        return text

    def encode(self, rendered: str, tokenize: Callable[[Tokenizer, str], list[int]]) -> list[int]:
        """Tokenizes a chat that was rendered from messages that went through `hide`."""
        aliased = self._spellings.sub(lambda match: self._alias(self._ids[match[0]]), rendered)
        text = re.sub(f"{self._secret}_([0-9]+)_", lambda match: chr(int(match[1])), aliased)
        ids = []
        for token_id in tokenize(self._copy, text):
            # A Unigram model has a control token as an ordinary piece too.
            if token_id in self._forbidden:
                ids += self._spell_out(token_id)
            else:
                ids.append(self._real_ids.get(token_id, token_id))
        return ids

    def _spell_out(self, token_id: int) -> list[int]:
        """Returns the ids of a token's characters, one by one."""
        return [
            token.id
            for character in str(self._copy.id_to_token(token_id))
            for token in self._copy.model.tokenize(character)
            if token.id not in self._forbidden
        ]
