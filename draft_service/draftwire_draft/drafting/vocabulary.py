"""Whether a draft's ids mean what a target's do."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_MISMATCHES_NAMED = 4


@dataclass(frozen=True)
class DraftVocabulary:
    model: str
    ids: Mapping[str, int]

    def differences_from(self, target: Mapping[str, int]) -> str | None:
        """Says where an id that both tokenizers have is not the same token. Sizes prove nothing."""
        target_tokens = {token_id: token for token, token_id in target.items()}
        draft_tokens = {token_id: token for token, token_id in self.ids.items()}
        shared = sorted(target_tokens.keys() & draft_tokens.keys())
        different = [id_ for id_ in shared if target_tokens[id_] != draft_tokens[id_]]
        if not different:
            return None
        examples = "; ".join(
            f"id {id_} is {target_tokens[id_]!r} in the target and {draft_tokens[id_]!r} in the draft"
            for id_ in different[:_MISMATCHES_NAMED]
        )
        return (
            f"{self.model} cannot draft for this target: their tokenizers differ at "
            f"{len(different)} of {len(shared)} ids ({examples})"
        )

    def mismatch_with(self, target: Mapping[str, int]) -> str | None:
        """Returns the differences. If there are none, it warns of the tokens that the draft lacks."""
        differences = self.differences_from(target)
        if not differences and (missing := len(set(target.values()) - set(self.ids.values()))):
            logger.warning(
                "%s lacks %d of the target's tokens, so it will guess less well.",
                self.model,
                missing,
            )
        return differences
