"""Names an invalid field as the caller of the OpenAI API wrote it."""

from __future__ import annotations

import re

from pydantic import ValidationError

from draftwire.errors import InvalidFieldError
from draftwire_draft.api.openai.schema import GenerationBody

_STRUCTURED_OUTPUTS = (
    "structured_outputs.json",
    "structured_outputs.json_object",
    "structured_outputs.regex",
    "structured_outputs.choice",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "response_format",
)
# Each pattern matches the start of a `GenerateRequest` field, or an option of `build_request`. It maps
# to the parameters that can set it. Any other field is named like its parameter, without its group.
_PARAMETERS = {
    r"stopping\.stop_strings": ("stop",),
    r"(stopping\.)?max_tokens$": ("max_tokens", "max_completion_tokens"),
    r"(sampling\.)?top_logprobs$": ("top_logprobs", "logprobs"),
    r"chat\.template_kwargs\.documents": ("documents", "chat_template_kwargs.documents"),
    r"chat\.template_kwargs": ("chat_template_kwargs", "documents"),
    r"chat\.tool_name": ("tool_choice",),
    r"(structure\b.*|grammar)$": (*_STRUCTURED_OUTPUTS, "tools"),
    r"(text|tokens\.ids|prompt|(resume\.)?prompt_token_ids|chat)$": ("prompt", "messages"),
}
_GROUP = re.compile(r"^(sampling|stopping|speculation|chat)\.")
# In an error's location, pydantic includes the member of a union that it tried.
_UNION_MEMBER = re.compile(r"\[|^(str|int|NamedTool)$")


def _was_sent(parameter: str, body: GenerationBody) -> bool:
    name, _, member = parameter.partition(".")
    if name not in body.model_fields_set:
        return False
    if name == "structured_outputs":
        return member in body.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
    return name != "response_format" or body.response_format.type != "text"


def as_sent(error: InvalidFieldError, body: GenerationBody) -> InvalidFieldError:
    """Returns an error about a request that was made from `body`, with the caller's name for the field."""
    parameter = _GROUP.sub("", error.field)
    for pattern, candidates in _PARAMETERS.items():
        if match := re.match(pattern, error.field):
            sent = (candidate for candidate in candidates if _was_sent(candidate, body))
            parameter = next(sent, candidates[0]) + error.field[match.end() :]
            break
    return InvalidFieldError(parameter, error.problem, error.reason)


def from_validation(error: ValidationError) -> InvalidFieldError:
    """Returns the first problem that pydantic found in a body."""
    failures = error.errors(include_url=False, include_input=False)
    first_field = failures[0]["loc"][:1]
    # A union fails once for each member. The member that got furthest is the one that was meant.
    attempts = [failure for failure in failures if failure["loc"][:1] == first_field]
    failure = max(attempts, key=lambda attempt: len(attempt["loc"]))

    steps = [step for step in failure["loc"] if not _UNION_MEMBER.search(str(step))]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    if failure["type"] in ("extra_forbidden", "none_required", "too_long"):
        problem = "is not supported"
    elif failure["type"] == "literal_error":
        problem = f"only {failure['ctx']['expected']} is supported"
    elif failure["type"] == "model_type":
        problem = "must be an object"
    else:
        problem = failure["msg"]
    return InvalidFieldError(field.lstrip(".") or "body", problem)
