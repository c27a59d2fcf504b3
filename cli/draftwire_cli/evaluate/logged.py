"""Reads what a log of API requests says besides its prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire_cli.evaluate.records import (
    CATEGORY_NAMES,
    SAMPLING_NAMES,
    PromptsError,
    Record,
    label_of,
)
from draftwire_cli.evaluate.samples import Sample, request_from

LOGGED_NAMES = (*SAMPLING_NAMES, "max_tokens", "max_completion_tokens")


@dataclass
class RefusedField:
    """A field of the logged requests that our HTTP API would answer with status 400."""

    name: str
    requests: int
    first_line: int
    problem: str


@dataclass(frozen=True)
class ApiCheck:
    """Whether our HTTP API takes a log's requests as they are."""

    requests: int
    accepted: int
    refused_fields: list[RefusedField]


def logged_options(sample: Sample) -> dict[str, Any]:
    """Returns a logged request's sampling settings and `max_tokens`, as our options."""
    fields = sample.record.fields()
    settings = {name: fields[name] for name in LOGGED_NAMES if name in fields}
    try:
        request = request_from(sample.body | settings)
    except InvalidFieldError as error:
        raise PromptsError(sample.line, str(error)) from None
    return {
        descriptor.name: value
        for group in (request.sampling, request.stopping)
        for descriptor, value in group.ListFields()
        if descriptor.name in LOGGED_NAMES
    }


def _logged_body(record: Record) -> dict[str, Any] | None:
    """Returns the chat completion request that a record holds, or None for any other record."""
    body = record.value
    if not isinstance(body, dict):
        return None
    for wrapper in ("request", "body"):
        if isinstance(body.get(wrapper), dict):
            body = body[wrapper]
    if not ("model" in body and "messages" in body):
        return None
    # OpenAI's client sends these at the top level.
    extra = body["extra_body"] if isinstance(body.get("extra_body"), dict) else {}
    ours = ("extra_body", *CATEGORY_NAMES)
    return {name: value for name, value in (body | extra).items() if name not in ours}


def _problems(body: dict[str, Any]) -> dict[str, str]:
    """Returns what is wrong with each field. The API names one at a time, so each is removed in turn."""
    problems = {}
    while True:
        try:
            request_from(body)
        except InvalidFieldError as error:
            name = next((name for name in body if error.field == name), None)
            name = name or error.field.partition(".")[0].partition("[")[0]
            problems[label_of(name)] = label_of(error)
            if name in body and name != "messages":
                del body[name]
                continue
        return problems


def check_against_api(samples: Sequence[Sample]) -> ApiCheck | None:
    """Checks the logged requests' fields as the HTTP API would. Returns None if there are none."""
    refused: dict[str, RefusedField] = {}
    requests = 0
    accepted = 0
    for sample in samples:
        if (body := _logged_body(sample.record)) is None:
            continue
        problems = _problems(body)
        requests += 1
        accepted += not problems
        for name, problem in problems.items():
            refused.setdefault(name, RefusedField(name, 0, sample.line, problem)).requests += 1
    return ApiCheck(requests, accepted, list(refused.values())) if requests else None
