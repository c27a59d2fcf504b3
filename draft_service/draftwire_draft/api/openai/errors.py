"""Names an invalid field as the caller of the OpenAI API wrote it."""

from __future__ import annotations

import re

from pydantic import ValidationError

from draftwire.errors import InvalidFieldError

# Each pattern matches the start of a `GenerateRequest` field, and maps it to the body's parameter.
_PARAMETERS = {
    r"stopping\.stop_strings": "stop",
    r"chat\.template_kwargs": "chat_template_kwargs",
    r"chat\.tool_name": "tool_choice",
    r"structure\b.*": "response_format",
    r"text|tokens\.ids": "prompt",
    r"chat$": "messages",
    r"(sampling|stopping|speculation|chat)\.": "",
}
# In an error's location, pydantic includes the member of a union that it tried.
_UNION_MEMBER = re.compile(r"\[|^(str|int|NamedTool)$")


def parameter_name(field: str) -> str:
    """Returns the body's parameter for a field of `GenerateRequest`. Other names are unchanged."""
    for pattern, replacement in _PARAMETERS.items():
        field = re.sub(f"^(?:{pattern})", replacement, field)
    return field


def from_validation(error: ValidationError) -> InvalidFieldError:
    """Returns the first problem that pydantic found in a body."""
    failures = error.errors(include_url=False)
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
    else:
        problem = failure["msg"]
    return InvalidFieldError(field.lstrip(".") or "body", problem)
