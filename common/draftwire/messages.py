"""Builds requests from plain Python values, and joins responses into a reply."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack, cast

from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.options_pb2 import (
    SamplingOptions,
    SpeculationOptions,
    StoppingOptions,
    TokenLogprob,
)

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]] | pb.GenerateRequest
"""Text to continue, token ids, chat messages with `role` and `content`, or a whole request."""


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
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int | None
    stop_strings: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    max_draft_tokens: int | None
    resume: pb.Resume | None
    cache_salt: str | None


_GROUP_OF_OPTION = {
    name: group
    for group, message in (
        ("sampling", SamplingOptions),
        ("stopping", StoppingOptions),
        ("speculation", SpeculationOptions),
    )
    for name in message.DESCRIPTOR.fields_by_name
}


def _with_prompt(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, pb.GenerateRequest):
        return pb.GenerateRequest.FromString(prompt.SerializeToString())
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if len(prompt) and isinstance(prompt[0], Mapping):
        messages = [pb.ChatMessage(**turn) for turn in cast("Sequence[Mapping[str, str]]", prompt)]
        return pb.GenerateRequest(chat=pb.Chat(messages=messages))
    return pb.GenerateRequest(tokens=pb.Tokens(ids=cast("Sequence[int]", prompt)))


def build_request(prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateRequest:
    """The request that the clients send for a prompt and options."""
    request = _with_prompt(prompt)
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if name == "stop_strings" and isinstance(value, str):
            value = [value]  # protobuf would take each character for a stop string
        fields: dict[str, Any] = {name: value}
        if group := _GROUP_OF_OPTION.get(name):
            fields = {group: fields}
        try:
            request.MergeFrom(pb.GenerateRequest(**fields))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    return request


@dataclass(frozen=True)
class Reply:
    """A whole generation."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    start: pb.GenerationStart
    finish: pb.GenerationFinish

    @classmethod
    def join(cls, responses: Iterable[pb.GenerateResponse]) -> Self:
        pieces = list(responses)
        return cls(
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[logprob for piece in pieces for logprob in piece.logprobs],
            start=pieces[0].start,
            finish=pieces[-1].finish,
        )
