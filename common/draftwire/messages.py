"""Builds requests from plain Python values, and joins responses into a reply."""

from __future__ import annotations

import difflib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict, Unpack, cast

from draftwire.errors import InvalidOptionError
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.options_pb2 import (
    SamplingOptions,
    SpeculationOptions,
    StoppingOptions,
    TokenLogprob,
)

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | pb.GenerateRequest
"""Text to continue, token ids, chat messages in OpenAI's shape, or a whole request."""


class Options(TypedDict, total=False):
    """The request's fields, as documented in protos/draftwire/v1. None means unset."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    choice: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int | None
    stop_strings: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    bad_words: Sequence[str] | None
    thinking_token_budget: int | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    skip_special_tokens: bool | None
    priority: int | None
    max_draft_tokens: int | None
    resume: pb.Resume | None
    cache_salt: str | None
    prediction: str | None
    model: str | None
    json_schema: Mapping[str, Any] | str | None
    best_effort: bool | None
    json_object: bool | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    # "auto", "none", "required", or OpenAI's object that names one function.
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


# The field of `GenerateRequest` that holds each option. Other options are at its top level.
_GROUP_OF_OPTION = {
    name: group
    for group, message in (
        ("sampling", SamplingOptions),
        ("stopping", StoppingOptions),
        ("speculation", SpeculationOptions),
        ("structure", pb.Structure),
        ("chat", pb.Chat),
    )
    for name in message.DESCRIPTOR.fields_by_name
}
_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_UNSPECIFIED,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
# What other clients call the options.
_SYNONYMS = {
    "stop": "stop_strings",
    "stop_sequences": "stop_strings",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "json_schema",
    "guided_json": "json_schema",
}


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text_of(content: Any) -> str:
    """Returns a message's text. OpenAI's text parts are joined with newlines."""
    if isinstance(content, str):
        return content
    if not (
        isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content)
    ):
        raise TypeError("a message's content must be text, or a list of text parts")
    for part in content:
        if part.get("type") != "text":
            raise ValueError(f"only text parts are supported, and one is {part.get('type')!r}")
    return "\n".join(part["text"] for part in content)


def _chat_message(turn: Mapping[str, Any]) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(
            id=call.get("id"),
            name=call["function"]["name"],
            arguments=_as_json(call["function"]["arguments"]),
        )
        for call in turn.get("tool_calls") or ()
    ]
    # A reply from OpenAI's client has empty fields that we lack, such as `refusal`.
    fields = {name: value for name, value in turn.items() if value not in (None, "", [])}
    if reasoning := fields.pop("reasoning_content", None):
        fields.setdefault("reasoning", reasoning)
    fields["content"] = _text_of(fields.get("content", ""))
    fields["tool_calls"] = calls
    return pb.ChatMessage(**fields)


def _with_prompt(prompt: Prompt) -> pb.GenerateRequest:
    """Returns a new request that holds the prompt. A whole request is copied."""
    if isinstance(prompt, pb.GenerateRequest):
        return pb.GenerateRequest.FromString(prompt.SerializeToString())
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if len(prompt) and isinstance(prompt[0], Mapping):
        messages = map(_chat_message, cast("Sequence[Mapping[str, Any]]", prompt))
        return pb.GenerateRequest(chat=pb.Chat(messages=messages))
    return pb.GenerateRequest(tokens=pb.Tokens(ids=cast("Sequence[int]", prompt)))


def _to_field(name: str, value: Any) -> tuple[str, Any]:
    """Returns the name and value of the protobuf field that carries an option."""
    if name in ("stop_strings", "choices", "bad_words") and isinstance(value, str):
        # protobuf would treat each character of a bare string as one entry.
        value = [value]
    match name:
        case "choices":
            return name, {"texts": value}
        case "json_schema":
            return name, _as_json(value)
        case "tools":
            return name, list(map(_as_json, value))
        case "chat_template_kwargs":
            return "template_kwargs", _as_json(value)
        case "tool_choice" if isinstance(value, Mapping):
            return "tool_name", value["function"]["name"]
        case "tool_choice":
            return name, _TOOL_CHOICES[value]
    return name, value


def _request_with_option(
    request: pb.GenerateRequest, option: str, value: Any
) -> pb.GenerateRequest:
    """Returns a request with only this option set, for merging into `request`."""
    name, value = _to_field(option, value)
    group = _GROUP_OF_OPTION.get(name)
    if group == "chat" and not request.HasField("chat"):
        raise ValueError("the prompt must be a chat")
    if (
        group == "structure"
        and name != "best_effort"
        and request.structure.WhichOneof("form") not in (None, name)
    ):
        raise ValueError("only one kind of structured output may be set")
    fields: dict[str, Any] = {group: {name: value}} if group else {name: value}
    return pb.GenerateRequest(**fields)


def _unknown_option(name: str) -> TypeError:
    """Returns the error for a keyword that is not an option, with the one that was probably meant."""
    similar = difflib.get_close_matches(name, Options.__annotations__, n=1)
    meant = _SYNONYMS.get(name) or next(iter(similar), None)
    hint = f"; did you mean {meant!r}?" if meant else ""
    return TypeError(f"unknown option {name!r}{hint}")


def build_request(prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateRequest:
    """Builds the request that the clients send. Raises `InvalidOptionError` for a bad value."""
    if unknown := options.keys() - Options.__annotations__:
        raise _unknown_option(min(unknown))
    name = "prompt"
    try:
        request = _with_prompt(prompt)
        for name, value in options.items():
            if value is not None:
                request.MergeFrom(_request_with_option(request, name, value))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidOptionError(name, str(error)) from None
    return request


def join_calls(pieces: Iterable[pb.ToolCall]) -> list[pb.ToolCall]:
    """Joins the streamed pieces of tool calls into whole calls."""
    # Each assignment to a protobuf string keeps the old copy, so the arguments are joined only once.
    by_call: defaultdict[int, list[pb.ToolCall]] = defaultdict(list)
    for piece in pieces:
        by_call[piece.index].append(piece)
    return [
        pb.ToolCall(
            index=index,
            id=call_pieces[0].id,
            name=call_pieces[0].name,
            arguments="".join(piece.arguments for piece in call_pieces),
        )
        for index, call_pieces in by_call.items()
    ]


@dataclass(frozen=True)
class Reply:
    """A whole generation, joined from its streamed responses."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    start: pb.GenerationStart
    finish: pb.GenerationFinish
    reasoning: str
    tool_calls: list[pb.ToolCall]
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)

    @classmethod
    def join(cls, responses: Iterable[pb.GenerateResponse]) -> Self:
        """Joins the responses of one finished generation."""
        pieces = list(responses)
        return cls(
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[logprob for piece in pieces for logprob in piece.logprobs],
            start=pieces[0].start,
            finish=pieces[-1].finish,
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=join_calls(call for piece in pieces for call in piece.tool_calls),
            prompt_logprobs=[logprob for piece in pieces for logprob in piece.prompt_logprobs],
        )

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, to append to the chat for its next turn."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in self.tool_calls
        ]
        return {
            "role": "assistant",
            "content": self.text,
            "reasoning": self.reasoning,
            "tool_calls": calls,
        }
