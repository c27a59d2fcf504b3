"""One prompt, from whatever record a file had for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.chat.tools import Tools
from draftwire_draft.openai_api.errors import from_validation
from draftwire_draft.openai_api.requests import chat_requests
from draftwire_draft.openai_api.schema import ChatBody

TEXT_NAMES = ("prompt", "question", "query", "input", "instruction", "text")
CATEGORY_NAMES = ("category", "task", "topic")
_CHAT_NAMES = ("messages", "conversations", "turns")
# Of a logged request, these shape the reply. Sampling and length come from the command's flags.
_REPLAYED = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "prediction",
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice"),
)
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


class PromptsError(Exception):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


@dataclass(frozen=True)
class Sample:
    body: dict[str, Any]  # as the OpenAI API takes it
    category: str
    line: int = field(compare=False)
    request: GenerateRequest = field(compare=False)
    not_replayed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def text(self) -> str:
        return self.request.chat.messages[-1].content


def name_of(key: str) -> str:
    return key.strip().casefold()


def choose_name(line: int, names: list[str], what: str) -> str | None:
    """Which of `names` holds the prompt. "prompt" settles it; of the others there may be only one."""
    found = [name for name in names if name in (*_CHAT_NAMES, "prompt")]
    found = found or [name for name in names if name in TEXT_NAMES]
    if len(found) > 1:
        raise PromptsError(
            line, f'the {what} "{found[0]}" and "{found[1]}" could each be the prompt'
        )
    return found[0] if found else None


def _messages(line: int, name: str, value: Any) -> list[Any]:
    if name == "turns" and isinstance(value, list) and value:
        value = value[0]
    elif name in _CHAT_NAMES:
        if not (isinstance(value, list) and value and all(isinstance(own, dict) for own in value)):
            raise PromptsError(line, f'"{name}" must be a list of turns, and not empty')
        turns = [
            {"role": _ROLES.get(str(own["from"]), own["from"]), "content": own.get("value")}
            if "from" in own
            else own
            for own in value
        ]
        while turns and turns[-1].get("role") == "assistant":  # the reply that was logged with it
            turns.pop()
        if not turns:
            raise PromptsError(line, f'"{name}" has only the assistant\'s turns')
        return turns
    if not (isinstance(value, str) and value.strip()):
        raise PromptsError(line, f'"{name}" must be text, and not empty')
    return [{"role": "user", "content": value.strip()}]


def sample_from(line: int, record: Any) -> Sample:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = {name_of(key): value for key, value in record.items() if value is not None}
    for wrapper in ("request", "body"):  # as in a log, or a file for the Batch API
        if isinstance(fields.get(wrapper), dict):
            fields |= {name_of(key): value for key, value in fields.pop(wrapper).items()}
    if (name := choose_name(line, list(fields), "fields")) is None:
        raise PromptsError(line, 'it has no "prompt", "messages", "turns" or "conversations"')
    body = {"messages": _messages(line, name, fields[name])}
    if name == "instruction" and fields.get("context"):
        raise PromptsError(line, 'join "instruction" and "context" into a "prompt"')
    body |= {own: fields[own] for own in _REPLAYED if fields.get(own) is not None}
    try:
        (request,) = chat_requests(ChatBody.model_validate(body))
        Tools.of(request.chat)
    except ValidationError as error:
        raise PromptsError(line, str(from_validation(error))) from None
    except InvalidFieldError as error:
        raise PromptsError(line, str(error)) from None
    category = next((str(fields[own]).strip() for own in CATEGORY_NAMES if own in fields), "")
    unused = (
        (fields.keys() & ChatBody.model_fields.keys()) - body.keys() - {"model", "stream", "user"}
    )
    return Sample(body, category, line, request, frozenset(unused))
