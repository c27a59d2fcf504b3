"""Says which fields of a request an older service would ignore.

Protobuf passes over the fields that it does not know. So each service names its revision of the
protocol in its first response, and the caller gives up on one that is too old for the request.
"""

from __future__ import annotations

from google.protobuf.message import Message

REVISION = 1

# The revision that added each field. Fields that are not listed are in revision 0.
_ADDED_IN = {
    "draftwire.v1.Chat.add_generation_prompt": 1,
    "draftwire.v1.Chat.continue_final_message": 1,
    "draftwire.v1.GenerateRequest.add_special_tokens": 1,
    "draftwire.v1.GenerateRequest.bad_words": 1,
    "draftwire.v1.GenerateRequest.priority": 1,
    "draftwire.v1.GenerateRequest.prompt_logprobs": 1,
    "draftwire.v1.GenerateRequest.skip_special_tokens": 1,
    "draftwire.v1.GenerateRequest.thinking_token_budget": 1,
    "draftwire.v1.GenerateRequest.truncate_prompt_tokens": 1,
    "draftwire.v1.StoppingOptions.include_stop_str_in_output": 1,
    "draftwire.v1.Structure.grammar": 1,
    "draftwire.v1.VerifyStart.bad_words": 1,
    "draftwire.v1.VerifyStart.priority": 1,
    "draftwire.v1.VerifyStart.prompt_logprobs": 1,
    "draftwire.v1.VerifyStart.thinking_budget": 1,
}


def ignored_field(request: Message, revision: int) -> str | None:
    """Returns the name of a field that is set in `request`, and unknown to a service of `revision`."""
    if revision >= REVISION:
        return None
    for field, value in request.ListFields():
        if _ADDED_IN.get(field.full_name, 0) > revision:
            return str(field.name)
        if isinstance(value, Message) and (name := ignored_field(value, revision)):
            return name
    return None
