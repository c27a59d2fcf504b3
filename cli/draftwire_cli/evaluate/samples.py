"""Turns one record of a prompts file into a request."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.api.openai.errors import from_validation
from draftwire_draft.api.openai.requests import chat_requests
from draftwire_draft.api.openai.schema import ChatBody
from draftwire_draft.text.chat.tools import Tools

# The names of a prompt's text, in tiers. A name in one tier takes precedence over later tiers.
_TEXT_TIERS = (("prompt",), ("instruction",), ("question", "query", "input", "text"), ("problem",))
TEXT_NAMES = tuple(name for tier in _TEXT_TIERS for name in tier)
_CHAT_NAMES = ("messages", "conversations", "conversation", "turns")
PROMPT_NAMES = (*_CHAT_NAMES, *TEXT_NAMES)
# The material that an instruction or a question is about, in the order in which it is appended.
_MATERIAL_NAMES = ("input", "context", "text", "question", "query")
# "instructions" is the name in OpenAI's Responses API.
_SYSTEM_NAMES = ("system", "system_prompt", "instructions")
_CATEGORY_NAMES = ("category", "task", "topic")
# The fields that a table can fill, since they hold plain text.
COLUMN_NAMES = {*TEXT_NAMES, *_MATERIAL_NAMES, *_SYSTEM_NAMES, *_CATEGORY_NAMES}
# Of a logged request, these shape the reply. Sampling and length come from the command's flags.
_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
_REPLY_FORM = (
    "response_format",
    "prediction",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
)
# Nobody expects these fields of a logged request to be replayed.
_NOT_WORTH_A_NOTE = ("model", "stream", "user")
# No model is known yet. The service that gets the request will check it against the real context.
_ANY_CONTEXT = 1 << 30
_ROLES = {
    **{role: role for role in ("system", "developer", "tool")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bard", "bing"), "assistant"),
}


class PromptsError(Exception):
    """A prompts file cannot be read, or is ambiguous."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


class EmptyRecordError(PromptsError):
    """A record's prompt is empty or absent. Published data sets have such gaps."""


@dataclass(frozen=True)
class Record:
    """One entry of a prompts file: a JSON value, a table's row, or a line of text."""

    line: int
    value: Any
    # The fields that the file states once, for all its records.
    shared: dict[str, Any] = field(default_factory=dict)
    # What messages call one of its parts: a "field" or a "cell".
    part: str = "field"
    # The names of the row's filled cells that `value` leaves out.
    other_columns: Collection[str] = ()


@dataclass(frozen=True)
class Sample:
    """One prompt, both as a `body` for the OpenAI API and as a `request` for ours."""

    body: dict[str, Any]
    category: str
    line: int = field(compare=False)
    request: GenerateRequest = field(compare=False)
    # The names of the record's fields that the request leaves out.
    not_replayed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def text(self) -> str:
        return self.request.chat.messages[-1].content

    @property
    def raw_body(self) -> dict[str, Any]:
        """The body for `/v1/completions`, which continues the last message as text."""
        reply_form = {name: value for name, value in self.body.items() if name in _REPLY_FORM}
        return {"prompt": self.text} | reply_form


def _label(value: Any) -> str:
    """Returns a name or a category as text for a report, which cannot hold a lone surrogate."""
    return str(value).strip().encode(errors="replace").decode()


def name_of(key: str) -> str:
    """Returns a field's or a column's name in the form in which names are compared."""
    return _label(key).casefold()


def choose_name(line: int, names: Collection[str], what: str) -> str | None:
    """Returns which of `names` holds the prompt, if any. Raises if two could."""
    for tier in (_CHAT_NAMES, *_TEXT_TIERS):
        found = [name for name in names if name in tier]
        if len(found) > 1:
            raise _ambiguous(line, what, *found[:2])
        if found:
            return found[0]
    return None


def _ambiguous(line: int, what: str, first: str, second: str) -> PromptsError:
    return PromptsError(line, f'the {what} "{first}" and "{second}" could each be the prompt')


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def fields_of(line: int, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a record's values by their comparable names. Raises if one would hide another."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = name_of(key)
        holds_text = name in (*_CHAT_NAMES, *COLUMN_NAMES) and not _is_blank(value)
        if _is_blank(fields.get(name)):
            fields[name] = value
        elif holds_text and value != fields[name]:
            raise PromptsError(line, f'it has two different values for "{name}"')
    return fields


def _unwrapped(line: int, record: Any) -> dict[str, Any]:
    """Returns a record's fields. Logs and files for the Batch API wrap the request in another."""
    if not isinstance(record, dict):
        return {"messages" if isinstance(record, list) else "prompt": record}
    fields = fields_of(line, record.items())
    for wrapper in ("request", "body", "extra_body"):
        if isinstance(fields.get(wrapper), dict):
            inner = fields.pop(wrapper)
            fields = fields_of(line, [*inner.items(), *fields.items()])
    return fields


def _turn(line: int, record: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn in OpenAI's form, from that form or from ShareGPT's."""
    fields = {name_of(key): value for key, value in record.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not (role := _ROLES.get(name_of(str(speaker)))):
        raise PromptsError(
            line, f"a turn's role is {speaker!r}, not system, user, assistant or tool"
        )
    contents = [fields.pop(name) for name in ("content", "value", "text") if name in fields]
    if role == "user" and not contents:
        raise PromptsError(line, "a user's turn has no content")
    return {"role": role, "content": next(filter(None, contents), None), **fields}


def _conversation(line: int, name: str, value: Any) -> list[dict[str, Any]]:
    """Returns the turns that the field `name` holds, without the last reply."""
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        raise PromptsError(line, f'"{name}" must be a list of turns')
    turns = [_turn(line, turn) for turn in value]
    # A log has the reply too, and that is what we generate.
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise EmptyRecordError(line, f'"{name}" has no turn to reply to')
    if any(turn["role"] == "user" and not turn["content"] for turn in turns):
        raise EmptyRecordError(line, "a user's turn has no content")
    return turns


def _user_turn(record: Record, name: str, text: Any) -> dict[str, Any]:
    if _is_blank(text):
        raise EmptyRecordError(record.line, f'its "{name}" {record.part} is empty')
    if not isinstance(text, str):
        raise PromptsError(record.line, f'"{name}" must be text')
    return {"role": "user", "content": text}


def _take_material(fields: dict[str, Any], instruction: str) -> list[str]:
    """Removes and returns the texts that go with an instruction, such as Alpaca's "input"."""
    return [
        fields.pop(name)
        for name in _MATERIAL_NAMES
        # Alpaca's "text" is the whole record again, with its answer.
        if isinstance(fields.get(name), str)
        and not (name == "text" and instruction in fields[name])
    ]


def _take_messages(record: Record, name: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Removes from `fields` the prompt that `name` leads, and returns it as a conversation."""
    line = record.line
    value = fields.pop(name, None)
    if name in _CHAT_NAMES and value == [] and "prompt" in fields:
        raise _ambiguous(line, "fields", "prompt", name)
    if name == "turns" and isinstance(value, list) and value:
        first = value[0]
        # A benchmark lists only the user's turns. The later ones would need the model's replies.
        if not isinstance(first, dict) or first.keys() == {"content"}:
            if len(value) > 1:
                fields["turns after the first"] = value[1:]
            return [
                _user_turn(record, name, first["content"] if isinstance(first, dict) else first)
            ]
    is_list_of_turns = isinstance(value, list) and all(isinstance(turn, dict) for turn in value)
    if is_list_of_turns or (name in _CHAT_NAMES and name != "turns" and value is not None):
        return _conversation(line, name, value)
    if name != "prompt" and isinstance(value, str | None):
        parts = [value, *_take_material(fields, value or "")]
        value = "\n\n".join(filter(None, parts))
    return [_user_turn(record, name, value)]


def _take_system(line: int, fields: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """Moves a system prompt from `fields` to the start of `messages`."""
    for name in _SYSTEM_NAMES:
        if not (content := fields.pop(name, None)):
            continue
        turn = {"role": "system", "content": content}
        if messages[0]["role"] != "system":
            messages.insert(0, turn)
        elif messages[0] != turn:
            raise PromptsError(line, f'"{name}" differs from its other system message')


def _request(line: int, body: dict[str, Any]) -> GenerateRequest:
    """Returns the request that the HTTP API would make of `body`."""
    try:
        (request,) = chat_requests(ChatBody.model_validate(body), _ANY_CONTEXT)
        Tools.of(request.chat)
    except ValidationError as error:
        raise PromptsError(line, str(from_validation(error))) from None
    except InvalidFieldError as error:
        raise PromptsError(line, str(error)) from None
    return request


def _worth_a_note(name: str, value: Any, request: GenerateRequest) -> bool:
    """Returns whether a field that was left over holds a setting, or text that the request lacks."""
    if name in _NOT_WORTH_A_NOTE or value in ([], {}):
        return False
    if isinstance(value, int | float):
        return name in ChatBody.model_fields or name in COLUMN_NAMES
    return all(value != message.content for message in request.chat.messages)


def sample_from(record: Record) -> Sample:
    """Returns a record's prompt. Raises `PromptsError` if it has none, or an invalid one."""
    line = record.line
    given = _unwrapped(line, record.value)
    fields = {
        name: value
        for name, value in [*record.shared.items(), *given.items()]
        if not _is_blank(value)
    }
    name = choose_name(line, fields, "fields")
    # A blank field counts only if no other holds the prompt.
    name = name or next((name for name in PROMPT_NAMES if name in given), None)
    if name is None:
        raise EmptyRecordError(line, 'it has no "prompt", "messages", "turns" or "conversations"')
    messages = _take_messages(record, name, fields)
    _take_system(line, fields, messages)
    body = {"messages": messages}
    body |= {key: fields.pop(key) for key in (*_CHAT_ONLY, *_REPLY_FORM) if key in fields}
    request = _request(line, body)
    category = next((_label(fields.pop(key)) for key in _CATEGORY_NAMES if key in fields), "")
    unused = [name for name, value in fields.items() if _worth_a_note(name, value, request)]
    return Sample(body, category, line, request, frozenset([*unused, *record.other_columns]))
