"""Feeds a transcript one pass at a time, and reads it as a gRPC client would."""

from draftwire_draft.api.service import to_message
from draftwire_draft.text.records import Commit


def commit(token_ids, **fields):
    """A pass that accepted all of these tokens but the last."""
    return Commit(token_ids, num_accepted=max(len(token_ids) - 1, 0), **fields)


def respond(transcript, *commits):
    for committed in commits:
        transcript.add(committed)
    return to_message(transcript.respond())
