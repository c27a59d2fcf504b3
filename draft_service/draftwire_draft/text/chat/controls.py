"""Keeps a message's text from writing the tokens that delimit turns."""

from __future__ import annotations

import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Sequence

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import Unigram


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


def _copy_of(tokenizer: Tokenizer, special_ids: Collection[int]) -> Tokenizer:
    """Returns a tokenizer that encodes alike, in which the added tokens `special_ids` are special too.

    It shares the original's vocabulary and merges, which are slow to copy.
    """
    copy = Tokenizer(tokenizer.model)
    copy.normalizer = tokenizer.normalizer
    copy.pre_tokenizer = tokenizer.pre_tokenizer
    # Tokens outside the vocabulary are numbered in the order in which they are added.
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    for token_id, token in added:
        token.special |= token_id in special_ids
    copy.add_tokens([token for _, token in added])
    return copy


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """Returns the id of the token that stands for text outside the vocabulary, if there is one."""
    unknown_id: int | None
    if isinstance(tokenizer.model, Unigram):
        unknown_id = json.loads(tokenizer.to_str())["model"]["unk_id"]
    else:
        spelling = tokenizer.model.unk_token
        unknown_id = tokenizer.token_to_id(spelling) if spelling else None
    return unknown_id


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

        self._copy = _copy_of(tokenizer, special_ids=control_ids)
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
        self._forbidden = control_ids - {_unknown_id(tokenizer)}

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
